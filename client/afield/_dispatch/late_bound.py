"""Lets lower layers use the `afield` namespace without importing it, which would be a circle.

Dispatch makes `Tensor`s, `Tensor`'s methods call the functions that return tensors, and gradient
rules are given the whole namespace. It is incomplete while those modules are imported, so use its
names only inside functions.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import afield as namespace
else:
    namespace = sys.modules["afield"]

__all__ = ["namespace"]
