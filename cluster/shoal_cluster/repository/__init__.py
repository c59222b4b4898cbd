"""Model repositories: listing them, reading a model out of one, and getting its files onto a node."""
