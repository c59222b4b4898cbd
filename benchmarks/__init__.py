"""Measurements. Nothing here is a test: speeds are ratios to a peer in one interleaved run."""
