"""The stores: actors that hold ledgers and run no model. They connect the rules in `sequences` to Ray."""
