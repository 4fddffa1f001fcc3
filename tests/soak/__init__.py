"""Runs the live pipeline under every kind of stress at once: `python scripts/dev.py soak`."""
