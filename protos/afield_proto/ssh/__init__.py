"""Reaches the warm cluster of another machine through the system's `ssh`.

`far_end.py` and what it imports are sent as text, and run there on a bare Python. So they use the
standard library alone, and take single names from each other: their packages do not exist there.
"""
