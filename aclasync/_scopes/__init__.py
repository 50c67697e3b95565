"""Blocks, and their teardown."""
