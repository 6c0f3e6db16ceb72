"""`af.connect` and the `Context` that it returns."""
