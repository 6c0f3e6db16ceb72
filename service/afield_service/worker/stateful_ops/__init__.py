"""The kernels of ops that need the worker's own state or files."""
