"""Triton's Python API, with which the `python` backend runs an unmodified `TritonPythonModel`."""
