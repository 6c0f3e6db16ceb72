"""Version 1 of the protocol. `make protos` writes the Python files from the .proto files."""
