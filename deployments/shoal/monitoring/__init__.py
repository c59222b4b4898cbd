"""Seeing the server: metrics, traces and the status page."""
