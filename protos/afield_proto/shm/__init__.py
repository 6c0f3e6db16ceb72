"""Shared memory, which carries large arrays between processes on one host."""
