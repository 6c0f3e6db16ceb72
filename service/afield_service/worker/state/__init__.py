"""What a worker holds: tensors, memory accounts, cancel scopes, names and cores."""
