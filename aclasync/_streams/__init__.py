"""Streams: an input, a window of workers that run its items, and the results in order."""
