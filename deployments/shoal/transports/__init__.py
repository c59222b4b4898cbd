"""The router's own listeners. They move bytes, and know nothing of models."""
