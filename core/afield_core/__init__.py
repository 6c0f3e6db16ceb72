"""What the client and the service agree on: ops, dtypes, errors and cancellation."""
