"""Runs commands. The only part that knows the event loop."""
