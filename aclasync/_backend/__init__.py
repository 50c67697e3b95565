"""The only part that knows OpenCL."""
