"""Every feature, through each interface, from tiny frames to 12 MP."""
