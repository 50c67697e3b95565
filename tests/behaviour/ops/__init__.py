"""Elementwise kernels and reductions."""
