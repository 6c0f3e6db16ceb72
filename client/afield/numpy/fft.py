"""`numpy.fft`, for tensors too."""

from typing import TYPE_CHECKING

from afield.numpy._functions import publish

if TYPE_CHECKING:
    from numpy.fft import *  # noqa: F403

publish(globals(), "fft.")
