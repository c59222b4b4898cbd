"""Any bytes, given to any of our decoders, are refused cleanly or become a request that can travel and run."""
