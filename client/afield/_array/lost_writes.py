"""Keeps other libraries from losing a write that is meant for a tensor.

Some of their code offers a foreign array no protocol. There, only the caller's frame tells a tensor
what is being done with it.
"""

import gc
import random
import sys
import threading
import traceback
from types import FrameType, MethodType

from afield._array.callers import library_of
from afield._dispatch.bytecode import called_names
from afield._dispatch.call_site import is_numpy_program
from afield._dispatch.handle import Handle

# What libraries convert their input with. Their compiled code may need a writable buffer.
_CONVERSIONS = frozenset(
    {"asarray_chkfinite", "atleast_1d", "atleast_2d", "atleast_3d", "ravel", "require"}
)
_ITERATORS = frozenset({"nditer", "nested_iters"})
# Given a foreign array as one of these arguments, the package writes to a copy, ignores it, or
# leaves half a result in it. It first converts the array, or asks whether it is NumPy's.
_OUTPUTS: dict[str | None, tuple[str, ...]] = {
    "scipy.ndimage": ("output", "distances", "indices"),
    "scipy.spatial": ("out",),
}
_PARTS_OF_A_CALL = (tuple, dict, MethodType)
_measured = threading.local()


def would_alias(caller: FrameType, copy: bool | None) -> bool:
    """Whether a download is for NumPy's own code, which would share an array's memory there."""
    name = caller.f_code.co_name
    if caller.f_globals.get("__package__") == "numpy.ma":
        return not copy or name == "filled"
    if library_of(caller) == "numpy":
        return not copy and name not in _CONVERSIONS
    # NumPy's iterators are compiled, and have no frame.
    may_call = not _ITERATORS.isdisjoint(caller.f_code.co_names)
    return may_call and not _ITERATORS.isdisjoint(called_names(caller.f_code, caller.f_lasti))


def is_temporary(x: Handle) -> bool:
    """Whether a NumPy program has no way left to its memory, as in `np.ma.array(np.ones(3))`.

    A write to a download of it is then not lost. The search of the heap takes milliseconds.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe().f_back)]
    users = [frame for frame in frames if library_of(frame) not in ("afield", "numpy")]
    if not (users and is_numpy_program(users[0])):
        return False
    if x._storage and sum(isinstance(each, Handle) for each in gc.get_referrers(x._storage)) > 1:
        return False
    named = {id(value) for frame in users for value in frame.f_locals.values()}
    named |= {id(frame.f_globals) for frame in users}
    holders = gc.get_referrers(x)
    # Only the calls under way may hold it, in what nothing else holds.
    while holders and type(holders[-1]) in _PARTS_OF_A_CALL and id(holders[-1]) not in named:
        if gc.get_referrers(holders.pop()):
            return False
    return not holders and id(x) not in named


def refuse_as_output(tensor: object, caller: FrameType) -> None:
    for name in _OUTPUTS.get(caller.f_globals.get("__package__"), ()):
        if caller.f_locals.get(name) is tensor:
            raise TypeError(
                f"{library_of(caller)} cannot write to a tensor as its `{name}` here. Leave that "
                "out, and assign the result: x[...] = result."
            )


def refuse_download_of_output(tensor: object, caller: FrameType | None) -> None:
    """SciPy may convert an argument some calls below the function that was given it."""
    while caller and library_of(caller) in ("numpy", "scipy"):
        refuse_as_output(tensor, caller)
        caller = caller.f_back


def note_length_taken(caller: FrameType) -> None:
    _measured.at = caller.f_code, caller.f_lasti


def refuse_shuffle(caller: FrameType) -> None:
    """For a caller that copies one row of a tensor to another.

    NumPy's shuffles are compiled and have no frame. They are known by taking the tensor's length
    and writing its rows within one instruction of the code that called them.
    """
    code, instruction = getattr(_measured, "at", (None, None))
    if caller.f_code is random.Random.shuffle.__code__ or (
        caller.f_code is code and caller.f_lasti == instruction
    ):
        raise TypeError(
            "this shuffle swaps views of a tensor's rows, which would repeat some and lose others. "
            "Use af.random.default_rng(seed).shuffle(x), or x[...] = x[rng.permutation(len(x))]."
        )
