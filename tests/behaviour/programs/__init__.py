"""Building programs, and passing arguments to their kernels."""
