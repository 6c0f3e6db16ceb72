"""Makes the draws of a generator whose state is on the client: there, or on a worker."""

import contextlib
import inspect
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from afield._array.callers import wants_arrays
from afield._array.tensor import Tensor
from afield._dispatch import apply_many, arguments, as_operand, planning, transfer
from afield._dispatch.subscripts import holds_tensors
from afield._runtime import ambient_state
from afield._runtime.device import Device
from afield.numpy._first_use import makes_tensors
from afield.random import Generator
from afield_core.dtypes import BY_NAME
from afield_core.errors import TracingError
from afield_core.op import Op
from afield_core.ops import random as ops

# Up to 64 KiB, a draw and its upload take less time than a wait for the worker.
_MOST_LOCAL_ITEMS = 8192
_NUMBERS = frozenset({int, float, bool, np.int64, np.float64, type(None)})
_DTYPES = frozenset(BY_NAME.values())
_OPTIONS = ops.NOT_LEGACY | {"check_valid", "replace", "size", "tol"}
_VECTORS = ("dirichlet", "multinomial", "multivariate_hypergeometric", "multivariate_normal")
# A legacy method, and the one of `Generator` that stands for it.
_RENAMED = dict.fromkeys(["rand", "random_sample", "tomaxint"], "random")
_RENAMED |= {"randn": "standard_normal", "randint": "integers", "random_integers": "integers"}
# Whatever its parameters, each draw takes as much of the stream as this one does with none.
_STAND_INS = {"choice": "random", "multivariate_normal": "standard_normal"}
_STEADY = "exponential gumbel laplace logistic lognormal normal permuted random rayleigh uniform"
_STAND_INS |= {name: name for name in f"{_STEADY} standard_exponential standard_normal".split()}


def method(kind: type, name: str) -> Callable[..., Any]:
    """That of NumPy's `Generator` or `RandomState`, but giving tensors for arrays."""
    plain = getattr(kind, name)
    # NumPy 2.2 has no signatures for its own.
    names = [*inspect.signature(getattr(Generator, _RENAMED.get(name, name))).parameters][1:]
    if kind is np.random.RandomState:
        names = [x for x in names if x not in ops.NOT_LEGACY or (name, x) == ("randint", "dtype")]
    is_spread = name in ("rand", "randn")
    # With at most this many numbers, and nothing else, it gives a scalar.
    most = names.index("size") if "size" in names and name not in _VECTORS else -1
    positional = {"multivariate_normal": 5, "permuted": 1}.get(name, len(names))

    def draw(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= most and _NUMBERS.issuperset(map(type, args)):
            if not kwargs:
                return plain(self, *args)
            if kwargs.get("size") is None and _NUMBERS.issuperset(map(type, kwargs.values())):
                return plain(self, *args, **kwargs)
        caller = sys._getframe().f_back or sys._getframe()
        if caller.f_globals.get("__name__") == "afield.numpy.random" and caller.f_back:
            caller = caller.f_back
        # NumPy's methods call each other through `self`, and have no frames of their own.
        if caller.f_globals is globals() or caller.f_globals is vars(ops):
            return plain(self, *args, **kwargs)
        given = {"size": args} if is_spread else dict(zip(names, args, strict=False))
        is_misused = not is_spread and len(args) > positional
        if kwargs:
            is_misused |= is_spread or not kwargs.keys() <= {*names[len(args) :]}
            given |= kwargs
        if name in ("bytes", "shuffle"):
            is_plain = not isinstance(given.get("x"), Tensor)
        else:
            is_plain = not isinstance(given.get("out"), Tensor | None) or wants_arrays(caller)
        if is_misused or is_plain:
            return plain(self, *args, **kwargs)

        def draw_here() -> Any:
            return plain(self, *given["size"]) if is_spread else plain(self, **given)

        return _drawn(self, name, given, draw_here)

    return named_after(plain, f"{kind.__name__}.{name}", draw)


def named_after(model: Any, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Give the function a name in `afield.numpy.random`, and the model's help."""
    function.__name__, function.__qualname__ = name.rpartition(".")[2], name
    function.__doc__, function.__module__ = model.__doc__, "afield.numpy.random"
    with contextlib.suppress(ValueError):
        vars(function)["__signature__"] = inspect.signature(model)
    return function


def _drawn(owner: Any, name: str, given: dict[str, Any], draw_here: Callable[[], Any]) -> Any:
    ambient = ambient_state.current.get()
    has_size = given.get("size") is not None
    # A tape or a trace has to follow even a scalar that comes of tensors.
    may_be_scalar = not (has_size or ambient.tapes or ambient.trace) and given.get("out") is None
    tensors = [key for key, value in given.items() if holds_tensors(value)]
    for key in tensors.copy():
        if key == "size":
            given[key] = arguments.integers(given[key])
        elif (
            key not in ("x", "out")
            and getattr(given[key], "ndim", 1) == 0
            and (key in _OPTIONS or (may_be_scalar and _are_numbers(given)))
        ):
            given[key] = given[key].numpy()[()]
        else:
            continue
        tensors.remove(key)
    if (tensors or _is_large(owner, name, given)) and _can_be_sent(given) and makes_tensors():
        near = next((x.device for x in given.values() if isinstance(x, Tensor)), None)
        drawn = _Call(owner, ambient.device or near).run(name, given)
        if name != "choice" or drawn.ndim or not may_be_scalar:
            return drawn
        return drawn.numpy()[()] if _is_array(given["a"]) else drawn.item()
    drawn = draw_here()
    if type(drawn) is np.ndarray and _fits(drawn) and makes_tensors():
        return transfer.upload(drawn, None)
    return drawn


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", hasattr(value, "__len__")))


def _are_numbers(given: dict[str, Any]) -> bool:
    return not any(_is_array(value) for key, value in given.items() if key not in _OPTIONS)


def _fits(array: Any) -> bool:
    return array.dtype.kind in "biufc" and array.dtype.newbyteorder("=") in _DTYPES


def _arrays(given: dict[str, Any]) -> list[Any]:
    """The parameters that are on the client, but for plain numbers."""
    return [
        np.asarray(value)
        for key, value in given.items()
        if not (type(value) in _NUMBERS or key in _OPTIONS or holds_tensors(value))
    ]


def _can_be_sent(given: dict[str, Any]) -> bool:
    return all(map(_fits, _arrays(given)))


def _is_large(owner: Any, name: str, given: dict[str, Any]) -> bool:
    size, items = given.get("size"), given.get("x", given.get("a"))
    if name == "choice" and size is None:
        return False
    count = 0
    # NumPy's own call says best what is wrong with the arguments.
    with contextlib.suppress(TypeError, ValueError):
        shapes = [array.shape for array in _arrays(given)]
        if size is not None:
            count = math.prod(arguments.integers(size))
        elif shapes:
            count = math.prod(np.broadcast_shapes(*shapes))
        if name in _VECTORS and size is not None:
            count *= max(shape[-1] for shape in shapes if shape)
        is_legacy = isinstance(owner, np.random.RandomState)
        shuffles_all = name == "permutation" or (is_legacy and not given.get("replace", True))
        if shuffles_all and isinstance(items, int | np.integer):
            count = int(items)
        elif name == "choice" and any(math.prod(shape) > count for shape in shapes):
            # More would travel than is drawn.
            return False
    return count > _MOST_LOCAL_ITEMS


class _Call(Generator):
    """One call of a method of `af.random`, with the state of one of NumPy's generators.

    From sending the state to storing the next it holds NumPy's own lock on that state, so no other
    thread draws the same numbers, even through `numpy.random`.
    """

    def __init__(self, owner: Any, device: Device | None) -> None:
        self._owner, self._device = owner, device
        self._is_legacy = isinstance(owner, np.random.RandomState)
        self._holder = owner if self._is_legacy else owner.bit_generator
        self._held = contextlib.ExitStack()
        # The sample and the next state, once a draw has been sent.
        self._sent: list[Tensor] = []

    def run(self, name: str, given: dict[str, Any]) -> Any:
        with self._held:
            if name == "tomaxint":
                drawn = (self.integers(2**64, dtype=np.uint64, **given) >> 1).astype(np.int64)
            elif name == "random_integers":
                warnings.warn("call randint instead", DeprecationWarning, stacklevel=4)
                if given.get("high") is None:
                    given |= {"low": 1, "high": given["low"]}
                drawn = self.integers(**given, endpoint=True)
            else:
                drawn = getattr(self, _RENAMED.get(name, name))(**given)
            if self._sent:
                sample, following = self._sent
                if drawn is not sample:
                    (given["x"] if drawn is None else drawn).wait()
                ops.unpack_state(following.numpy(), self._holder)
        return drawn

    def _check(self, op: Op, *parameters: Any, **attributes: Any) -> None:
        """The draw itself raises at the call."""

    def _draw(self, op: Op, *parameters: Any, **attributes: Any) -> Tensor:
        name, operands = op.name.removeprefix("random."), [*map(as_operand, parameters)]
        any_state = ops.pack_state(np.random.PCG64(0))
        spec = (planning.infer(op, [any_state, *operands], attributes).specs or [])[0]
        if op is ops.CHOICE and self._is_legacy and not (operands or attributes["replace"]):
            # As NumPy does it, but where a memory limit counts the whole permutation.
            order = self._draw(ops.PERMUTATION, n=attributes["n"])
            return order[: spec.size].reshape(spec.shape).copy()
        bits, is_traced = self._owner._bit_generator, bool(ambient_state.current.get().trace)
        source = type(bits).__name__, self._is_legacy
        is_known = source[0] in ops.ALGORITHMS and type(bits) is getattr(np.random, source[0])
        is_local = not holds_tensors(operands) and (is_traced or spec.size <= _MOST_LOCAL_ITEMS)
        if is_local or not (is_known and ops.is_sound(bits.state)):
            values = [np.asarray(x) if isinstance(x, Tensor) else x for x in operands]
            drawn = ops.sample(self._owner, name, *values, **attributes)
            return transfer.upload(drawn, self._device)
        self._held.enter_context(bits.lock)
        state = transfer.upload_whole(ops.pack_state(self._holder), self._device)
        results = apply_many(op, state, *operands, device=self._device, source=source, **attributes)
        if is_traced:
            self._held.close()
            self._skip(name, spec.shape, attributes)
        else:
            self._sent = results
        return results[0]

    def _skip(self, name: str, shape: tuple[int, ...], attributes: dict[str, Any]) -> None:
        """Move the stream on by a draw that a trace has recorded, and cannot wait for."""
        if name not in _STAND_INS or not attributes.get("replace", True):
            raise TracingError(
                f"this {name} with tensors as parameters would have to wait for its generator's "
                "next state, which a traced function cannot do. Draw with af.random.default_rng."
            )
        if name == "permuted":
            self._owner.permuted(np.empty(shape, bool), axis=attributes["axis"])
        else:
            kept = ("dtype", "method") if _STAND_INS[name] == name else ()
            options = {key: attributes[key] for key in kept if key in attributes}
            ops.sample(self._owner, _STAND_INS[name], size=shape, **options)
