"""Sessions that run a client's own TensorFlow graph, each in an actor."""
