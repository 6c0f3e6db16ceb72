"""Finds the user's line that has led to a call of afield's."""

import sys
from types import FrameType

from afield._runtime.ipython import site_in_cell
from afield_core.failure import printable

# NumPy is among them since `numpy.take(x, ...)` and its kin only call the tensor's method.
_OWN_PREFIXES = ("afield.", "afield_core.ops.", "numpy._core.")


class _OwnPackages(dict[str | None, bool]):
    """A cache of whether a package is afield's own, so that its frames are skipped."""

    def __missing__(self, package: str | None) -> bool:
        self[package] = is_own = f"{package}.".startswith(_OWN_PREFIXES)
        return is_own


is_own_package = _OwnPackages()


def calling_frame() -> FrameType:
    return users_frame(sys._getframe(1))


def users_frame(caller: FrameType) -> FrameType:
    while is_own_package[caller.f_globals.get("__package__")] and caller.f_back:
        caller = caller.f_back
    return caller


def calling_site() -> str:
    return site_of(calling_frame())


def site_of(frame: FrameType) -> str:
    file, line, function = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    in_cell = "IPython" in sys.modules and site_in_cell(file, line, function)
    return printable(in_cell or f"{file}:{line} in {function}")
