"""From a call to a command."""
