"""Gradients: the tape, the graph that it records, and rules that users supply."""
