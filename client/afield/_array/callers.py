"""Tells from a caller's frame whose code it is, and so what it expects of an array."""

import sys
from types import FrameType

import numpy as np

from afield._dispatch.call_site import is_own_package

_WRITTEN_FOR_NUMPY = frozenset({"matplotlib", "numpy", "pandas", "scipy", "sklearn"})
# Code that has no protocol for foreign arrays, and works on a tensor that passes for this class.
# A key is a module, or a module and one of its functions.
_ARRAYS_PASS_FOR: dict[object, type] = {
    "einops._backends": np.ndarray,
    "numpy._core._methods": np.ndarray,
    "numpy.matrixlib.defmatrix": np.ndarray,
    "numpy.testing._private.utils": np.ndarray,
    ("pandas.core.common", "is_bool_indexer"): np.ndarray,
    ("pandas.core.dtypes.common", "is_array_like_deprecate_non_pandas"): np.ndarray,
    ("pandas.core.groupby.grouper", "_convert_grouper"): list,
}
# It would fill a column of objects with the scalar.
_TAKING_0D_ARRAYS = "pandas.core.construction", "sanitize_array"

# The ids of `afield.numpy`, its modules and its functions, once it has been imported.
numpy_names: set[int] = set()


def library_of(caller: FrameType) -> str:
    return str(caller.f_globals.get("__package__")).partition(".")[0]


def wants_arrays(caller: FrameType) -> bool:
    """Whether the caller hands what NumPy's functions give to code that takes only ndarrays."""
    return library_of(caller) in _WRITTEN_FOR_NUMPY


def needs_all_values(caller: FrameType | None) -> bool:
    """Whether the caller would go on to read each element, or keep it as an object."""
    return caller is not None and library_of(caller) in ("matplotlib", "pandas")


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
    function = module, caller.f_code.co_name
    if scalar_type is None:
        return _ARRAYS_PASS_FOR.get(module) or _ARRAYS_PASS_FOR.get(function, own)
    if function == _TAKING_0D_ARRAYS:
        return np.ndarray
    # `numbers.Real` asks from the module `abc`.
    is_asked = module == "abc" or caller.f_code is np.isscalar.__code__
    return scalar_type if is_asked or is_numpy_program(caller) else own
