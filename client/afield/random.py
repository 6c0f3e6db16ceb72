"""Seeded random numbers, drawn on the worker."""
