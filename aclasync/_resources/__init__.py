"""What scopes own."""
