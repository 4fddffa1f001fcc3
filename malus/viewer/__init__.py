"""The window of `malus view`. It needs the extra `viewer`."""
