"""Ensembles: the graph of a config, and the running of one request through it. No I/O."""
