"""Ordered, two-way channels of messages to an actor: a Unix socket on one node, Ray calls between nodes."""
