"""A router's way to the models: the schedulers of `scheduling`, wired to links and a clock."""
