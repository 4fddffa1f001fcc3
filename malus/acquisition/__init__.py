"""Sources of raw frames: cameras, polarimeters, files and simulated instruments."""
