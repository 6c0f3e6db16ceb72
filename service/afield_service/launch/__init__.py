"""Ways to start a whole cluster."""
