"""Linear algebra. The last two axes of an operand are a matrix, and any before them a stack.

`cholesky`, `inv` and `solve` wait for the worker, so that `except LinAlgError` works.
"""

from afield._beyond.linalg import *  # noqa: F403
from afield._beyond.linalg import EigResult as EigResult
from afield._beyond.linalg import QRResult as QRResult
from afield._beyond.linalg import SlogdetResult as SlogdetResult
from afield._beyond.linalg import SVDResult as SVDResult
from afield._numpy import table

__all__ = ["LinAlgError"]  # noqa: F405

table.publish(globals(), "linalg.")
