"""One open context: its parts put together, and the programs that it has loaded."""
