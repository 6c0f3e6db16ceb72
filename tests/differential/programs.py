"""Runs one random program on afield and on NumPy, step by step, and compares every live array.

`run_program(ctx, seed)` works on any open context.
"""

import operator
import warnings

import numpy as np
import pytest

import afield as af
from afield_core.dtypes import BY_NAME
from differential import draws
from differential.draws import chance, integer, pick
from differential.refusals import builtin_class

_MAX_LIVE = 12
_MAX_SIZE = 2000
_DTYPES = ["float64", "float64", "float32", "int64", "int64", "int8", "uint8", "bool", "complex128"]
_BINARY = ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lt", "ge", "eq", "ne"]
_IN_PLACE = ["iadd", "iadd", "isub", "imul", "ifloordiv", "imod", "iand", "ixor"]
_UNARY = [
    "abs",
    "negative",
    "positive",
    "sign",
    "square",
    "floor",
    "round",
    "logical_not",
    "conj",
    "isnan",
]


class Pair:
    """One array on each side."""

    def __init__(self, local, remote):
        self.local, self.remote = local, remote


def _side(argument, name):
    if isinstance(argument, tuple):
        return tuple(_side(each, name) for each in argument)
    return getattr(argument, name) if isinstance(argument, Pair) else argument


class Program:
    dtypes = _DTYPES

    def __init__(self, ctx, seed):
        self.devices = ctx.devices
        self.rng = np.random.default_rng(seed)
        self.live = []
        self.log = []

    def both(self, label, function, *arguments):
        """Calls `function(xp, ...)` on each side. Either both give a result or both refuse."""
        if "floordiv" in label and any(np.isinf(each).any() for each in _side(arguments, "local")):
            return  # Here afield follows the standard, and NumPy follows Python.
        self.log.append(f"{label} {[_describe(each) for each in arguments]}")
        try:
            local = function(np, *_side(arguments, "local"))
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            with pytest.raises(builtin_class(error)):
                function(af, *_side(arguments, "remote"))
            return
        remote = function(af, *_side(arguments, "remote"))
        if local is not None:
            self.keep(np.asarray(local), af.asarray(remote))

    def keep(self, local, remote):
        assert (remote.shape, remote.dtype) == (local.shape, local.dtype)
        if local.size <= _MAX_SIZE:
            self.live.append(Pair(local, remote))

    def uploaded(self, local, device=None):
        return Pair(local, af.asarray(local, device=device or pick(self.rng, self.devices)))

    def partner(self, shape):
        """A scalar, a NumPy array, a new tensor, or a live one that may overlap or be elsewhere."""
        rng = self.rng
        fitting = [x for x in self.live if x.local.shape == shape[len(shape) - x.local.ndim :]]
        if fitting and chance(rng, 0.5):
            return pick(rng, fitting)
        if chance(rng, 0.4):
            return pick(rng, [1, 2, -3, 2.0, True, np.int8(2)])
        local = draws.array(rng, draws.broadcastable(rng, shape), pick(rng, self.dtypes))
        return self.uploaded(local) if chance(rng, 0.5) else local

    def create(self):
        pair = self.uploaded(draws.array(self.rng, of_dtype=pick(self.rng, self.dtypes)))
        self.log.append(f"create {_describe(pair)}")
        self.live.append(pair)

    def view(self, x):
        rng, shape = self.rng, x.local.shape
        label, function, argument = pick(
            rng,
            [
                *[("index", lambda xp, x, key: x[key], draws.key(rng, shape, arrays=False))] * 4,
                *[("reshape", lambda xp, x, to: xp.reshape(x, to), draws.reshaping(rng, shape))]
                * 2,
                (
                    "transpose",
                    lambda xp, x, to: x.transpose(to),
                    draws.permutation(rng, len(shape)),
                ),
                ("flip", lambda xp, x, axis: xp.flip(x, axis), draws.axes(rng, len(shape))),
                ("expand", lambda xp, x, axis: xp.expand_dims(x, axis), integer(rng, -2, 1)),
                ("real", lambda xp, x, _: x.real, None),
                ("broadcast", lambda xp, x, to: xp.broadcast_to(x, to) + 0, (2, *shape)),
                ("ravel", lambda xp, x, order: x.ravel(order), pick(rng, "CF")),
                ("last row", lambda xp, x, _: [x, *x][-1], None),
            ],
        )
        self.both(label, function, x, argument)

    def compute(self, x):
        rng, shape = self.rng, x.local.shape
        kind = pick(rng, ["unary", "binary", "binary", "reduce", "join", "convert", "order"])
        if kind == "unary":
            name = pick(rng, _UNARY)
            self.both(name, lambda xp, x: getattr(xp, name)(x) * True, x)
        elif kind == "binary":
            name = pick(rng, _BINARY)
            operands = (x, self.partner(shape))[:: pick(rng, [1, -1])]
            self.both(name, lambda xp, a, b: getattr(operator, name)(a, b), *operands)
        elif kind == "reduce":
            name, axes = pick(rng, ["sum", "max", "min", "any"]), draws.axes(rng, len(shape))
            self.both(name, lambda xp, x, axes: getattr(x, name)(axes), x, axes)
        elif kind == "join":
            name, axis = pick(rng, ["concat", "stack"]), draws.axis(rng, len(shape))
            other = pick(rng, [each for each in self.live if each.local.shape == shape])
            self.both(name, lambda xp, a, b: getattr(xp, name)((a, b), axis=axis), x, other)
        elif kind == "convert":
            dtype = pick(rng, ["float64", "complex128", "bool"])
            self.both("astype", lambda xp, x, dtype: x.astype(dtype), x, dtype)
        else:
            axis = draws.axis(rng, len(shape))
            self.both("sort", lambda xp, x, axis: xp.sort(x, axis=axis), x, axis)

    def key(self, x):
        """An index whose arrays are tensors if it is valid, so that no error depends on data."""
        key = draws.key(self.rng, x.local.shape, arrays=chance(self.rng, 0.6))
        try:
            selected = np.shape(x.local[key])
        except IndexError:
            return key, None
        parts = key if isinstance(key, tuple) else (key,)
        if chance(self.rng, 0.5):
            key = tuple(self.uploaded(each) if np.ndim(each) else each for each in parts)
        return key, selected

    def gather(self, x):
        self.both("gather", lambda xp, x, key: x[key], x, self.key(x)[0])

    def assign(self, x):
        key, selected = self.key(x)
        value = self.partner(selected or ())
        parts = _side(key if isinstance(key, tuple) else (key,), "local")
        if any(np.ndim(part) for part in parts) or not selected:
            # What NumPy accepts here depends on a mask's values, or on NumPy's version.
            value = self.uploaded(draws.array(self.rng, selected or (), x.local.dtype))
        self.both("assign", lambda xp, x, key, value: x.__setitem__(key, value), x, key, value)

    def update(self, x):
        name, other = pick(self.rng, _IN_PLACE), self.partner(x.local.shape)
        self.both(name, lambda xp, x, other: getattr(operator, name)(x, other), x, other)

    def move(self, x):
        device = pick(self.rng, self.devices)
        self.log.append(f"move {_describe(x)} to {device}")
        stays = device == x.remote.device
        self.keep(x.local if stays else x.local.copy("K"), x.remote.to_device(device))

    def drop(self, x):
        self.live.remove(x)

    def step(self):
        if len(self.live) < 2 or chance(self.rng, 0.08):
            return self.create()
        steps = [self.view] * 4 + [self.compute] * 3 + [self.assign, self.update] * 2
        steps += [self.gather, self.move, self.drop]
        step = self.drop if len(self.live) > _MAX_LIVE else pick(self.rng, steps)
        return step(pick(self.rng, self.live))

    def compare(self):
        for pair in self.live:
            np.testing.assert_array_equal(pair.remote.numpy(), pair.local, strict=True)


def _describe(argument):
    if isinstance(argument, Pair):
        local = argument.local
        return f"tensor@{id(argument) % 9973}{local.shape}{local.dtype}{local.strides}"
    if isinstance(argument, tuple):
        return tuple(map(_describe, argument))
    return (
        f"array{argument.shape}{argument.dtype}" if isinstance(argument, np.ndarray) else argument
    )


class SpreadProgram(Program):
    """On a group that spreads everything, with arrays that start in uneven and empty pieces."""

    dtypes = tuple(BY_NAME)

    def __init__(self, ctx, seed):
        super().__init__(ctx, seed)
        self.members, self.group = ctx.devices, af.DeviceGroup(ctx.devices, spread_above=0)
        self.devices = [self.group] * 4 + ctx.devices[-1:]

    def uploaded(self, local, device=None):
        rng = self.rng
        if device or not local.ndim or not local.flags.c_contiguous or chance(rng, 0.4):
            return super().uploaded(local, device)
        axis = integer(rng, 0, local.ndim - 1)
        bounds = np.sort(rng.integers(0, local.shape[axis] + 1, integer(rng, 2, 4)))
        pieces = np.split(local, bounds, axis)
        homes = [*self.members, *(pick(rng, self.members) for _ in pieces)]
        with af.device(self.group):
            uploads = [af.asarray(x, device=home) for x, home in zip(pieces, homes, strict=False)]
            return Pair(local, af.from_pieces(uploads, axis))


def run_program(ctx, seed, steps=120, kind=Program):
    program = kind(ctx, seed)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            for _ in range(steps):
                program.step()
                if chance(program.rng, 0.08):
                    program.compare()
            program.compare()
        except (Exception, pytest.fail.Exception) as failure:
            failure.add_note("\n".join([f"seed {seed}, last steps:", *program.log[-20:]]))
            raise
