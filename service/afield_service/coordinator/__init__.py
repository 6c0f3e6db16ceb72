"""The coordinator: membership, contexts and the relay."""
