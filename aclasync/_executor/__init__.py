"""A context for code that is not async, on a thread of its own."""
