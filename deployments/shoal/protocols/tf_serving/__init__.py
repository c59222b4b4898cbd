"""TensorFlow's wire protocols. Nothing here imports TensorFlow."""
