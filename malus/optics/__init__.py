"""The physics, as plain functions of numbers: no buffers, threads or back ends."""
