"""Guards: checks that the Python values which a traced function read are still the same.

`stepping` reports each bytecode instruction that the user's code runs, `operand_stack` works out
what it reads and writes, `reads` records that, and `codegen` turns the record into a function that
checks it. `volatile` recognizes the reads that no guard can check, such as the clock's.
"""

from afield._tracing.guards.checking import Guards
from afield._tracing.guards.codegen import guards_for
from afield._tracing.guards.reads import Reads
from afield._tracing.guards.stepping import observed
from afield._tracing.guards.values import SCALARS, is_compared_by_parts

__all__ = ["SCALARS", "Guards", "Reads", "guards_for", "is_compared_by_parts", "observed"]
