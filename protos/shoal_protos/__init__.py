"""Wire definitions. `make protos` rebuilds the generated modules from the .proto files."""
