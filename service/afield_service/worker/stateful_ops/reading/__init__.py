"""Reads arrays from files and URLs on the worker, so that they never pass through a client."""
