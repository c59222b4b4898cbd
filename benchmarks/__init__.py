"""Benchmarks. They are not tests: each speed is a ratio to another server, measured in the same interleaved run."""
