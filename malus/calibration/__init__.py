"""Finds an instrument's A and W from measurements of references."""
