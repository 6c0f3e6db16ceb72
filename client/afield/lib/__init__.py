"""The part of `numpy.lib` that libraries look for in an array's namespace."""

from afield.lib import stride_tricks

__all__ = ["stride_tricks"]
