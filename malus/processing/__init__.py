"""The array API: checks input, owns buffers and runs the physics as kernels."""
