"""`Function`, which finds the way to run one of NumPy's functions for the arguments of a call."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from afield._array.methods import require_output, store
from afield._numpy import on_client, on_worker
from afield._numpy.creation import laid_out, with_rank
from afield._runtime.device import Device
from afield_core.dtypes import UnsupportedDTypeError
from afield_core.ops.by_name import ROWS

# They change nothing that can be seen of a tensor.
_IGNORED = ("like", "overwrite_input", "subok")
# NumPy has signatures for its compiled functions only from 2.4. Before that these stand in, where
# no way has all the parameters.
_SIGNATURES: dict[str, Callable[..., None]] = {
    "array": lambda object, dtype=None, *, copy=True, order="K", subok=0, ndmin=0, like=0: None,
    "asarray": lambda a, dtype=None, order=None, *, device=None, copy=None, like=None: None,
    "bincount": lambda x, /, weights=None, minlength=0: None,
    "concatenate": lambda arrays, /, axis=0, out=None, *, dtype=None, casting="same_kind": None,
    "dot": lambda a, b, out=None: None,
    "empty_like": lambda prototype, dtype=None, order="K", subok=1, shape=None, *, device=0: None,
    "lexsort": lambda keys, axis=-1: None,
    "packbits": lambda a, /, axis=None, bitorder="big": None,
    "putmask": lambda a, /, mask, values: None,
    "ravel_multi_index": lambda multi_index, dims, mode="raise", order="C": None,
    "unpackbits": lambda a, /, axis=None, count=None, bitorder="big": None,
    "zeros": lambda shape, dtype=None, order="C", *, device=None, like=None: None,
}
_SIGNATURES |= {"asanyarray": _SIGNATURES["asarray"], "empty": _SIGNATURES["zeros"]}


class Way:
    """A function that serves some calls. It may decline one by giving NotImplemented.

    Its positional parameters are the first of NumPy's, under any names.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        code, self.defaults = function.__code__, function.__defaults__ or ()
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        most = sys.maxsize if code.co_flags & inspect.CO_VARARGS else code.co_argcount + 1
        self.function, self.positional = function, names[: code.co_argcount]
        required = code.co_argcount - len(self.defaults)
        self.counts = range(min(code.co_posonlyargcount, required), most)
        self.keywords = frozenset(names[code.co_posonlyargcount :])
        self.needed = {*names[code.co_argcount :]} - (function.__kwdefaults__ or {}).keys()
        self.takes_any = bool(code.co_flags & inspect.CO_VARKEYWORDS)

    def takes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if self.needed and not self.needed <= kwargs.keys():
            return False
        return len(args) in self.counts and (self.takes_any or kwargs.keys() <= self.keywords)

    def call_by_name(self, given: dict[str, Any], parameters: Sequence[str]) -> Any:
        """`given` has the names of NumPy's `parameters`."""
        given, args, defaults = dict(given), [], self.defaults
        first_default = len(self.positional) - len(defaults)
        for place, (theirs, own) in enumerate(zip(parameters, self.positional, strict=False)):
            if theirs in given or own in given:
                args.append(given.pop(theirs if theirs in given else own))
            elif place >= first_default:
                args.append(defaults[place - first_default])
        return self.function(*args, **given) if self.takes(args, given) else NotImplemented


@dataclass
class Function:
    """One of NumPy's functions, with the ways to run it on a worker.

    If no way takes a call, the worker calls NumPy's own function, if that is listed there.
    """

    # Its path from `numpy`, such as "linalg.svd".
    name: str
    ways: Sequence[Way]
    creates: bool
    # It views or writes to its first argument, which an upload of that cannot stand for.
    in_place: bool
    # Its ways take what is FOREIGN too.
    takes_anything: bool

    @functools.cached_property
    def own(self) -> Callable[..., Any]:
        return operator.attrgetter(self.name)(np)  # type: ignore[no-any-return]

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.own)
        except ValueError:
            return inspect.signature(_SIGNATURES.get(self.name) or self.ways[-1].function)

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for way in self.ways:
            if way.takes(args, kwargs):
                if (result := way.function(*args, **kwargs)) is not NotImplemented:
                    return result
                break
        return self._run_by_name(self._named(args, kwargs))

    def _named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by their names, without those that only repeat a default."""
        parameters = self._signature.parameters
        own = {name for way in self.ways for name in way.keywords} - parameters.keys()
        named = {name: kwargs[name] for name in own & kwargs.keys()}
        try:
            bound = self._signature.bind(*args, **{k: v for k, v in kwargs.items() if k not in own})
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        for name, value in bound.arguments.items():
            default = parameters[name].default
            if parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                named |= value
            elif not (name in _IGNORED or (type(value) is type(default) and value == default)):
                named[name] = value
        return named

    def _run_by_name(self, given: dict[str, Any]) -> Any:
        parameters = self._signature.parameters
        # These are seen to afterwards, in the same way for every function.
        after = ("order", "ndmin") if self.creates else ("out",)
        plain = {name: value for name, value in given.items() if name not in after}
        if (out := given.get("out")) is not None:
            require_output(out)
        for way in self.ways:
            if (result := way.call_by_name(plain, list(parameters))) is NotImplemented:
                continue
            if self.creates and len(given) > len(plain):
                order, is_new = given.get("order"), not any(x is result for x in given.values())
                result = with_rank(result, given.get("ndmin", 0))
                return (
                    result.copy(order)
                    if is_new and order in ("C", "F")
                    else laid_out(result, order)
                )
            # With another dtype, NumPy's own rules say what is computed in which.
            fits = out is None or (result.dtype, result.shape) == (out.dtype, out.shape)
            if fits or self.name not in ROWS:
                return store(result, out)
            break
        if self.name not in ROWS:
            raise UnsupportedDTypeError(f"{self.name} cannot run on a worker with these arguments")
        required = [name for name, each in parameters.items() if each.default is each.empty]
        args = [given.pop(name) for name in required if name in given]
        return on_worker.call(self.name, *args, **given)

    def run_or_download(self, args: Sequence[Any], kwargs: dict[str, Any], found: int) -> Any:
        """For a call with a tensor. `found` is what `on_client.survey` finds in it."""
        is_foreign = found & on_client.FOREIGN and not self.takes_anything
        if not (is_foreign or self._needs_client(args, kwargs)):
            try:
                return self.run(args, without_cpu(kwargs))
            except UnsupportedDTypeError:
                pass
        return on_client.call(self.own, args, kwargs, self._written(args, kwargs))

    def _needs_client(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        return self.in_place and isinstance(self._first(args, kwargs), np.ndarray)

    def _first(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return args[0] if args else kwargs.get(next(iter(self._signature.parameters)))

    def _written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        if self.name in WRITERS:
            return [self._first(args, kwargs)]
        return [out_of(self.own, args, kwargs)]


WRITERS = frozenset({"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"})


def without_cpu(kwargs: dict[str, Any]) -> dict[str, Any]:
    """NumPy's one device stands for the default one."""
    if "device" in kwargs and not isinstance(kwargs["device"], Device):
        np.empty(0, device=kwargs["device"])
        return {name: value for name, value in kwargs.items() if name != "device"}
    return kwargs


def out_of(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    place = _place_of_out(function)
    return args[place] if place < len(args) else kwargs.get("out")


@functools.cache
def _place_of_out(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(_SIGNATURES.get(function.__name__, function)).parameters
        is_positional = parameters["out"].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
    except (KeyError, ValueError):
        return sys.maxsize
    return list(parameters).index("out") if is_positional else sys.maxsize
