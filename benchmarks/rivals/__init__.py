"""Other servers that run the same workloads, each in the fastest configuration that we know."""
