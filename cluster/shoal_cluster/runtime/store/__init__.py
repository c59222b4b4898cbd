"""The model-free actors that hold ledgers: the rules of `sequences` and `replication`, wired to Ray."""
