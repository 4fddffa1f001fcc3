"""Simulated instruments with known truth, for the demo and for tests."""
