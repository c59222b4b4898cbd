"""The types that every other folder uses: requests, tensors, errors, settings and traces."""
