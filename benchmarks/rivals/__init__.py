"""Other servers, each in the best set-up that we know for the same work."""
