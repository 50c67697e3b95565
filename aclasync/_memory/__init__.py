"""Who gets memory and when, and how bytes move."""
