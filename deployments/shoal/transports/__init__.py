"""The router's HTTP and gRPC servers. They move bytes, and know nothing of models or protocols."""
