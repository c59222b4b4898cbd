"""Parses, completes and validates a model's config.pbtxt."""
