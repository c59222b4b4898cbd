"""What TensorFlow Serving's messages mean, for routers and for warm-ups. Nothing here imports TensorFlow."""
