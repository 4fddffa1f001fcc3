"""Runs a per-pixel function on the CPU or, through CuPy, on a GPU. Knows no optics."""
