"""Tells from a caller's frame whose code it is, and so what it expects of an array."""

import sys
from types import FrameType

import numpy as np

from afield._dispatch.call_site import is_own_package

_WRITTEN_FOR_NUMPY = frozenset({"matplotlib", "numpy", "pandas", "scipy", "sklearn"})
# These ask for an ndarray only to choose code that works on a tensor as well.
_TAKING_NDARRAYS = frozenset({"einops._backends", "numpy.testing._private.utils"})

# The ids of `afield.numpy`, its modules and its functions, once it has been imported.
numpy_names: set[int] = set()


def library_of(caller: FrameType) -> str:
    return str(caller.f_globals.get("__package__")).partition(".")[0]


def wants_arrays(caller: FrameType) -> bool:
    """Whether the caller hands what NumPy's functions give to code that takes only ndarrays."""
    return library_of(caller) in _WRITTEN_FOR_NUMPY


def is_numpy_program(caller: FrameType | None) -> bool:
    """Whether the caller's module has imported `afield.numpy`, or something from it."""
    return bool(
        numpy_names
        and caller
        and not is_own_package[caller.f_globals.get("__package__")]
        and not numpy_names.isdisjoint(map(id, caller.f_globals.values()))
    )


def beyond_standard_library(caller: FrameType | None) -> FrameType | None:
    """Who has called `pprint` or `logging`, say."""
    while caller and str(caller.f_globals.get("__name__")).partition(".")[0] in (
        sys.stdlib_module_names
    ):
        caller = caller.f_back
    return caller


def class_shown(own: type, scalar_type: type | None, caller: FrameType) -> type:
    """A second class for `isinstance` to try, after a tensor's own."""
    module = caller.f_globals.get("__name__")
    if scalar_type is None:
        return np.ndarray if module in _TAKING_NDARRAYS else own
    # `numbers.Real` asks from the module `abc`.
    is_asked = module == "abc" or caller.f_code is np.isscalar.__code__
    return scalar_type if is_asked or is_numpy_program(caller) else own
