"""Compares what is wanted with what runs, acts on the difference, and publishes routes.

It is never on the request path. Killed, it comes back from its checkpoint and adopts what is running.
"""
