"""Guards: the check that what a function's Python read while it was traced still holds.

`stepping` reports each bytecode instruction that the user's code runs, `operand_stack` works out
what it reads and writes, `reads` keeps `reads`, and `codegen` turns that into a function.
`volatile` tells the reads that no guard can check.
"""

from afield._tracing.guards.checking import Guards
from afield._tracing.guards.codegen import guards_for
from afield._tracing.guards.reads import Reads
from afield._tracing.guards.stepping import observed
from afield._tracing.guards.values import SCALARS, is_compared_by_parts

__all__ = ["SCALARS", "Guards", "Reads", "guards_for", "is_compared_by_parts", "observed"]
