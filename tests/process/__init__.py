"""What shows only in a process of its own."""
