"""`af.py_function` and `af.resource`: a user's own Python, pickled and sent to a worker."""
