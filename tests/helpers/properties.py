"""Settings with which a property test tries the same examples on every run."""

from hypothesis import settings

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
