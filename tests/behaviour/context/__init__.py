"""A context as a whole: its options, its guards, what it shows, and its rare paths."""
