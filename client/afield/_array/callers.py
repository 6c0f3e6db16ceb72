"""Tells from a caller's frame whose code it is, and so what it expects of an array."""

import builtins
import dis
import itertools
import sys
from types import FrameType

import numpy as np

from afield._dispatch.bytecode import called_names
from afield._dispatch.call_site import is_numpy_program

_WRITTEN_FOR_NUMPY = frozenset({"matplotlib", "numpy", "pandas", "scipy", "sklearn"})
# Code that has no protocol for foreign arrays, and works on a tensor that passes for this class.
# A key is a module, or a module and one of its functions.
_ARRAYS_PASS_FOR: dict[object, type] = {
    "einops._backends": np.ndarray,
    "matplotlib.streamplot": np.ndarray,
    "numpy._core._methods": np.ndarray,
    "numpy.matrixlib.defmatrix": np.ndarray,
    "numpy.testing._private.utils": np.ndarray,
    ("pandas.core.common", "is_bool_indexer"): np.ndarray,
    ("pandas.core.dtypes.common", "is_array_like_deprecate_non_pandas"): np.ndarray,
    ("pandas.core.groupby.grouper", "_convert_grouper"): list,
    ("scipy.sparse.linalg._interface", "aslinearoperator"): np.ndarray,
    "sklearn.model_selection._search": np.ndarray,
    "sklearn.utils._param_validation": np.ndarray,
}
_SCALARS_PASS_FOR: dict[object, type] = {
    ("pandas.core.construction", "sanitize_array"): np.ndarray,
    ("pandas.core.indexing", "_getitem_axis"): list,
}
_USING_NUMBERS = ("matplotlib.", "pandas.", "sklearn.model_selection.")
_ITERATING = {*vars(builtins), *vars(itertools), "deque", "extend", "fsum", "update"} - {"None"}


def library_of(caller: FrameType) -> str:
    return str(caller.f_globals.get("__package__")).partition(".")[0]


def wants_arrays(caller: FrameType) -> bool:
    """Whether the caller hands what NumPy's functions give to code that takes only ndarrays."""
    return library_of(caller) in _WRITTEN_FOR_NUMPY


def wants_numbers(caller: FrameType | None, *, are_floats: bool) -> bool:
    """Whether a caller that iterates over a vector goes on to use each element on the client."""
    user = caller
    while user and str(user.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        user = user.f_back
    if user is None or not is_numpy_program(user):
        return f"{user and user.f_globals.get('__package__')}.".startswith(_USING_NUMBERS)
    opname = dis.opname[user.f_code.co_code[user.f_lasti]] if user is caller else ""
    if "CALL" in opname:
        # `numpy.roots(x)` iterates too, to find a tensor.
        return not _ITERATING.isdisjoint(called_names(user.f_code, user.f_lasti))
    # `a, b = x` mostly goes on to compute with them, and should not wait.
    return not (are_floats and opname.startswith("UNPACK"))


def class_shown(own: type, scalar_type: type | None, caller: FrameType) -> type:
    """A second class for `isinstance` to try, after a tensor's own."""
    module = caller.f_globals.get("__name__")
    function = module, caller.f_code.co_name
    if scalar_type is None:
        return _ARRAYS_PASS_FOR.get(module) or _ARRAYS_PASS_FOR.get(function, own)
    if function in _SCALARS_PASS_FOR:
        return _SCALARS_PASS_FOR[function]
    # `numbers.Real` asks from the module `abc`.
    is_asked = module == "abc" or caller.f_code is np.isscalar.__code__
    return scalar_type if is_asked or is_numpy_program(caller) else own
