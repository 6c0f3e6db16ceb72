"""The `afield` commands that act on a running cluster."""
