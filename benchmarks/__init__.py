"""Benchmarks: ``python -m benchmarks`` for speed and memory, ``benchmarks.stalls`` for stalls."""
