"""Files: checkpoints on the client, and arrays that workers read and write."""
