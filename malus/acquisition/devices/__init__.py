"""Devices that switch a polarimeter's states. Each file has one, with its settings."""
