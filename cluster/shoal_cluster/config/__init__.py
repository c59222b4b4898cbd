"""A model's config.pbtxt: reading it, filling it in, checking it, and what the server derives from it."""
