"""The actor that owns one instance of a model."""
