"""Scopes and streams: what they own, and how they end."""
