"""Runs ONNX graphs on a GPU, in float32, as kernel launches on the current CuPy stream."""
