"""The data plane of a router, a driver script or a model that calls others: schedulers joined to links and a clock."""
