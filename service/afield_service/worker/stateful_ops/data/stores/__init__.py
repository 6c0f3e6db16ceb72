"""Bytes in folders and behind URLs, within a worker's roots."""
