"""`numpy.linalg`, for tensors too."""

from typing import TYPE_CHECKING

from afield.numpy._functions import publish

if TYPE_CHECKING:
    from numpy.linalg import *  # noqa: F403

publish(globals(), "linalg.")
