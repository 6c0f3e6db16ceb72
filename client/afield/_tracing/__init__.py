"""`af.function`: Python that is traced once, and then runs on a worker as one instruction."""
