"""Shoal's own API, which health probes and the `shoal` command call."""
