"""Lists model repositories, reads models from them, and copies a model's files to a node."""
