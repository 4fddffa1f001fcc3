"""File formats, as arrays and metadata."""
