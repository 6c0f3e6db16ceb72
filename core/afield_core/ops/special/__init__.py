"""The ops of SciPy's special functions."""
