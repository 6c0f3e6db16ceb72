"""The `afield` namespace, for the layers that it is built on. This is their one way up to it.

Dispatch makes `Tensor`s, `Tensor`'s methods call the functions that return tensors, and gradient
rules are given the whole namespace. It is still empty while those modules are imported, so use its
names inside functions only.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import afield as namespace
else:
    namespace = sys.modules["afield"]

__all__ = ["namespace"]
