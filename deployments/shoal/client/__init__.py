"""The Python client. `shoal` exports its public names."""
