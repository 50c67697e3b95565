"""Pure logic: no thread, clock, file or ``async``."""
