"""Variables: state on a worker that is assigned whole or not at all."""

# Stored pickles name `afield._variable.Variable`.
from afield._variable.variable import Variable

__all__ = ["Variable"]
