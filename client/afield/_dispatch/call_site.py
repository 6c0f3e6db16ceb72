"""Finds the user's line that has led to a call of afield's."""

import sys
import traceback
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
# The ids of `afield.numpy`, its modules and its functions, once it has been imported.
numpy_names: set[int] = set()


def is_numpy_program(caller: FrameType | None) -> bool:
    """Whether the caller's module has imported `afield.numpy`, or one of its functions."""
    return bool(
        numpy_names
        and caller
        and not is_own_package[caller.f_globals.get("__package__")]
        and not numpy_names.isdisjoint(map(id, caller.f_globals.values()))
    )


def is_in_numpy_program() -> bool:
    """Whether such a module has led to this call, through any library."""
    frames = traceback.walk_stack(sys._getframe()) if numpy_names else ()
    return any(is_numpy_program(frame) for frame, _ in frames)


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


def as_in_numpy(error: Exception) -> None:
    """A NumPy program may print an error that its own line has raised. The rest becomes a note."""
    caller = calling_frame()
    if getattr(error, "site", None) == site_of(caller) and is_numpy_program(caller):
        message, _, whence = str(error).partition("\n  op ")
        error.args = (message,)
        error.add_note(f"  op {whence}")
