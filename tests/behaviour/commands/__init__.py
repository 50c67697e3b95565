"""How commands are ordered, awaited, failed and withdrawn."""
