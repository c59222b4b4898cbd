"""Who runs next, where, and with whom. Plain classes that are fed events and `now`, and do no I/O."""
