"""Special functions, computed by SciPy on the worker."""
