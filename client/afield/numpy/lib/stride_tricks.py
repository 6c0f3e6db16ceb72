"""`numpy.lib.stride_tricks`, for tensors too."""

from typing import TYPE_CHECKING

from afield._numpy.table import STRIDE_TRICKS
from afield.numpy._functions import publish

if TYPE_CHECKING:
    from numpy.lib.stride_tricks import *  # noqa: F403

publish(globals(), STRIDE_TRICKS)
