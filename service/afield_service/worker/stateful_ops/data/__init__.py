"""Reads and writes arrays in files and stores, so that they never pass through a client.

`kernels.py` runs in the worker, and all the rest in a helper process. A library that crashes or
hangs on a damaged file then costs no tensor, and a cancel simply kills it.
"""
