"""The tests and timings that need a GPU: python -m benchmarks.gpu [NAMES]."""
