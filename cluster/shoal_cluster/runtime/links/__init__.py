"""Ordered, two-way channels of messages to an actor.

A link is a Unix socket within a node and a TCP connection between nodes. Where the port cannot be reached, Ray calls
carry the same messages.
"""
