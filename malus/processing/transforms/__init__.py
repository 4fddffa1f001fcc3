"""Polar-aware rotations and flips."""
