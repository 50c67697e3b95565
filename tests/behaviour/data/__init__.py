"""Tensors and images, and the ways that data gets into and out of them."""
