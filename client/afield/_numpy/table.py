"""The table of NumPy's functions, from which `afield`, `afield.numpy` and NumPy's protocols draw.

A function's ways are the one of that name in `_standard` or `_beyond`, then one with more of
NumPy's signature from a module beside this one, and last NumPy's own on the worker.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from afield import _beyond, _standard
from afield._array import methods
from afield._array.tensor import Tensor
from afield._beyond import fft, linalg
from afield._dispatch import apply, shortcuts
from afield._numpy import (
    algebra,
    arranging,
    creation,
    formulas,
    on_client,
    reducing,
    ufuncs,
    writes,
)
from afield._numpy.function import WRITERS, Function, Way
from afield_core.ops.by_name import ROWS, UFUNCS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


STRIDE_TRICKS = "lib.stride_tricks."
# In `afield.numpy` these give a tensor, whatever they are given.
_CREATING = _names(
    """arange array asanyarray asarray asarray_chkfinite ascontiguousarray asfortranarray bartlett
    blackman copy diag_indices empty empty_like eye fft.fftfreq fft.rfftfreq from_dlpack
    fromfunction full full_like geomspace hamming hanning identity indices kaiser linspace logspace
    mask_indices meshgrid ones ones_like require tri tril_indices triu_indices zeros zeros_like"""
)
# They read the client's files, or call a user's Python for each part. What they give is uploaded.
UPLOADING = _names(
    """apply_along_axis fromfile fromiter fromregex fromstring genfromtxt loadtxt piecewise"""
)
# They take a function or other data, which they do not treat as an array.
_TAKING_ANYTHING = UPLOADING | {"apply_over_axes", "fromfunction", "mask_indices"}
_VIEWING = _names(
    """array_split broadcast_to diagonal dsplit expand_dims flip hsplit moveaxis nan_to_num ravel
    reshape rollaxis rot90 split squeeze swapaxes transpose trim_zeros vsplit
    lib.stride_tricks.as_strided lib.stride_tricks.sliding_window_view"""
)
# They need no values, so NumPy's own are called on stand-ins.
_OF_SPECS = _names(
    "can_cast common_type einsum_path iscomplexobj isrealobj ndim result_type shape size"
)
# Here afield's own function takes the same call as NumPy's, and gives another answer or none.
_DIFFERING = _names(
    """argsort broadcast_arrays can_cast cross einsum linalg.eig linalg.eigvals linalg.pinv
    linalg.qr result_type sort unique_values where"""
)
# NumPy leaves these to a method of a foreign first argument, such as a pandas Series.
_DELEGATING = _names("all amax amin any argmax argmin cumprod cumsum max mean min prod std sum var")
# NumPy has no further arguments for these, and they are too common to pay for a wrapper.
_AS_WIDE = _names("broadcast_to expand_dims flip moveaxis permute_dims squeeze transpose where")
_SAME_AS = {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "concat": "concatenate",
    "permute_dims": "transpose",
    "row_stack": "vstack",
}


def _on_stand_ins(name: str) -> Callable[..., Any]:
    def stand_in(x: Tensor) -> Any:
        return x._spec.stand_in()[()] if x._placed.is_scalar else x._spec.stand_in()

    def function(*args: Any, **kwargs: Any) -> Any:
        """NumPy's own, which needs only shapes and dtypes."""
        named = {key: on_client.replaced(value, stand_in) for key, value in kwargs.items()}
        return getattr(np, name)(*on_client.replaced(args, stand_in), **named)

    return function


def _uploading(name: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        """NumPy's own, run on the client. Its result is uploaded."""
        kwargs.pop("like", None)
        return on_client.uploaded(on_client.call(getattr(np, name), args, kwargs, None))

    return function


def _listed(module: ModuleType, prefix: str = "") -> dict[str, Any]:
    named = {prefix + name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in named.items() if type(value) is FunctionType}


_OWN = _listed(_standard) | _listed(_beyond) | _listed(linalg, "linalg.") | _listed(fft, "fft.")
_OWN["tensordot"] = linalg.tensordot
_COMPOSED = {f"linalg.{name}": getattr(algebra, name) for name in algebra.LINALG}
for _module in (algebra, arranging, creation, formulas, reducing, writes):
    _COMPOSED |= _listed(_module)
for _name in ("as_strided", "sliding_window_view"):
    _COMPOSED[STRIDE_TRICKS + _name] = _COMPOSED.pop(_name)
_COMPOSED |= {name: _on_stand_ins(name) for name in _OF_SPECS}
_COMPOSED |= {name: _uploading(name) for name in UPLOADING}

# `linalg` and `fft` have the same names in every release that afield supports.
_NAMES = [
    name
    for name in {*_OWN, *_COMPOSED, *ROWS, *_SAME_AS} - UFUNCS.keys()
    if not name.startswith("ufunc.") and ("." in name or name in vars(np))
]
# Those of afield's that only take the place of NumPy's for the Array API.
_ONLY_OWN = _names("broadcast_shapes finfo iinfo isdtype")


@functools.cache
def function(name: str, *, is_numpys: bool = True) -> Function:
    """With `is_numpys`, NumPy's answer goes before afield's documented one."""
    plain = _SAME_AS.get(name, name)
    own = None if is_numpys and name in _DIFFERING else _OWN.get(name) or _OWN.get(plain)
    ways = [Way(each) for each in (own, _COMPOSED.get(plain)) if each]
    kinds = name in _CREATING, plain in _VIEWING | WRITERS, name in _TAKING_ANYTHING
    return Function(plain, ways, *kinds)


NUMPYS = frozenset(_NAMES) - _ONLY_OWN


def named(function: Any, name: str, module: str, like: Any) -> Any:
    """With the signature and the text of `like`, under a name that pickle can find."""
    function.__wrapped__, function.__doc__ = like, like.__doc__
    function.__name__ = function.__qualname__ = name.rpartition(".")[2]
    function.__module__ = module
    return function


def _widened(name: str) -> Callable[..., Any]:
    """afield's own function, which takes NumPy's arguments too."""
    if name not in _OWN:
        return lambda *args, **kwargs: function(name, is_numpys=False).run(args, kwargs)
    return methods.with_short_way(name, _trying_first(_OWN[name], name))


def _trying_first(own: Callable[..., Any], name: str) -> Callable[..., Any]:
    def widened(*args: Any, **kwargs: Any) -> Any:
        if name in _DELEGATING and args and _has_own_rules(args[0], name):
            return _standard.asarray(getattr(np, name)(*args, **kwargs))
        # Trying costs nothing, and checking the arguments first would slow every call.
        try:
            return own(*args, **kwargs)
        except TypeError:
            if Way(own).takes(args, kwargs):
                raise
        return function(name, is_numpys=False).run(args, kwargs)

    return widened


def _has_own_rules(x: Any, name: str) -> bool:
    is_foreign = not isinstance(x, (Tensor, np.ndarray, np.generic))
    return is_foreign and hasattr(x, _SAME_AS.get(name, name))


def with_short_way(ufunc: np.ufunc, general: Callable[..., Any]) -> Callable[..., Any]:
    if not (op := ufuncs.OPS.get(ufunc)):
        return general
    return shortcuts.unary(op, general) if ufunc.nin == 1 else shortcuts.binary(op, general)


def _ufunc(ufunc: np.ufunc) -> Any:
    def general(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) == ufunc.nin and (op := ufuncs.OPS.get(ufunc)):
            return apply(op, *args)
        return ufuncs.call(ufunc, *args, **kwargs)

    return ufuncs.described(with_short_way(ufunc, general), ufunc, ufuncs.WAYS)


def under(prefix: str) -> list[tuple[str, str]]:
    """The functions of one module, such as that with the prefix "linalg.": paths and names."""
    paths = [name for name in NUMPYS if name.startswith(prefix)]
    return [(path, name) for path in paths if "." not in (name := path.removeprefix(prefix))]


def publish(names: dict[str, Any], prefix: str) -> None:
    """Gives one of afield's own modules its functions, in the place of any narrower ones."""
    module, found = names["__name__"], {}
    for path, name in under(prefix):
        like = _OWN.get(path) or operator.attrgetter(path)(np)
        found[name] = like if path in _AS_WIDE else named(_widened(path), name, module, like)
    if not prefix:
        made = {ufunc: _ufunc(ufunc) for ufunc in set(UFUNCS.values())}
        for name, ufunc in sorted(UFUNCS.items(), key=lambda pair: pair[0] in vars(_standard)):
            like = _OWN.get(name) or getattr(linalg, name, ufunc)
            found[name] = named(made[ufunc], name, module, like)
    names |= found
    names["__all__"] = sorted({*names.get("__all__", ()), *found})
