"""The config, the live pipeline and batch processing."""
