"""Triton's Python backend: runs an unmodified `TritonPythonModel`."""
