"""Finds states and the settling time for a liquid-crystal polarimeter, from air."""
