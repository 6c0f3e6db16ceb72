"""Files: checkpoints on the client, and arrays that a worker reads."""
