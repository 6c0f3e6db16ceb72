"""Runs a context's instructions in order, on its executor thread."""
