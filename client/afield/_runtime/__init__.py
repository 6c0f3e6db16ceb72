"""A context's connection to its cluster: streams to workers, waits, cancels and failures."""
