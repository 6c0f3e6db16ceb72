"""Hashes a resource's factory, with the same result in each program that has that factory.

A pickle will not do: it holds file names, line numbers, random ids, and sets in a random order.
"""

import functools
import hashlib
import io
import pickle
import random
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from afield._dispatch.handle import Handle
from afield._user_code import dependencies, stand_ins
from afield._user_code.pickling import CACHED, ResourceName, cell_contents, is_importable, is_users

_ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str})
# Py_TPFLAGS_HEAPTYPE
_MADE_AT_RUN_TIME = 1 << 9
_WHERE_IT_IS = {"__file__", "__name__", "__package__", "__path__", "__spec__", "__loader__"}
_BESIDE_THE_POINT = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"),
    *("__annotations__", "__annotations_cache__", "__annotate_func__", "_abc_impl"),
    *("_value2member_map_", "__static_attributes__"),
}


def fingerprint(factory: Any) -> str:
    return _Digests().of_all(factory).hex()


class _Digests:
    """Hashes an object by all that it refers to, and remembers each hash so that cycles end."""

    def __init__(self) -> None:
        # By id: the object, which keeps the id its own, and its digest.
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._stand_ins = stand_ins.current()
        self._names: set[str] = set()
        self._modules: list[ModuleType] = []
        self._reducers = cloudpickle.Pickler(io.BytesIO()).dispatch_table

    def of_all(self, value: Any) -> bytes:
        """With the attributes of the user's modules that any of the code mentions."""
        digest, attributes = self._of(value), dict[tuple[int, str], Any]()
        while fresh := {
            (index, name): vars(module)[name]
            for index, module in enumerate(self._modules)
            for name in sorted(vars(module).keys() & self._names - _WHERE_IT_IS)
            if (index, name) not in attributes
        }:
            attributes |= fresh
            digest = self._of((digest, fresh))
        return digest

    def _of(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return (hex(value) if type(value) is int else ascii(value)).encode() + b";"
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself;"
            digest = hashlib.sha256(type(value).__qualname__.encode())
            if isinstance(value, pickle.PickleBuffer):
                digest.update(value.raw())
            elif type(value) in (bytes, bytearray):
                digest.update(value)
            else:
                for member in self._members(value):
                    digest.update(self._of(member))
            self._known[id(value)] = value, digest.digest()
        return self._known[id(value)][1]

    def _members(self, value: Any) -> Iterable[Any]:
        if id(value) in self._stand_ins:
            # The worker makes its own, so the state of this one does not matter.
            return []
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return [(key, value[key]) for key in sorted(value, key=self._of)]
        if isinstance(value, set | frozenset):
            return sorted(value, key=self._of)
        if isinstance(value, CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_posonlyargcount
            return value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, counts
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, ModuleType):
            if dependencies.own_module(value.__name__) is value:
                self._modules.append(value)
                if dependencies.is_compiled(value):
                    return self._of_files([value.__name__])
            return [value.__name__]
        if isinstance(value, type):
            if is_importable(value) or not value.__flags__ & _MADE_AT_RUN_TIME:
                return value.__module__, value.__qualname__
            members = {k: x for k, x in vars(value).items() if k not in _BESIDE_THE_POINT}
            return value.__name__, value.__bases__, members
        if isinstance(value, ResourceName):
            return value.name, value._instance
        if isinstance(value, np.random.Generator):
            # The seed, if it was chosen. Its state differs from run to run, or from draw to draw.
            seed = getattr(value.bit_generator.seed_seq, "entropy", None)
            return [] if isinstance(seed, int) and seed >= 2**64 else [seed]
        if any(value is getattr(x, "__self__", None) for x in (np.random.rand, random.random)):
            return []
        if isinstance(value, TypeVar):
            return [value.__name__]
        if type(value) is CACHED:
            return [value.__wrapped__]
        if type(value) is functools.cached_property:
            return [value.func]
        return [] if isinstance(value, Handle) else self._reduced(value)

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        namespace, uses = function.__globals__, dependencies.used_names(function.__code__)
        yield function.__defaults__, function.__kwdefaults__
        if not is_users(namespace):
            yield namespace["__name__"], function.__code__.co_qualname
            # A decorator's wrapper holds the user's function, or several, and state of its own.
            yield [*filter(callable, cell_contents(function.__closure__ or ()).values())]
            yield dict(getattr(function, "registry", ()))
            return
        self._names |= uses.names
        yield function.__code__, cell_contents(function.__closure__ or ())
        yield {k: namespace[k] for k in uses.globals if k in namespace and k not in _WHERE_IT_IS}
        # By their files, since one program may have imported them and another not.
        yield self._of_files(dependencies.imported(function.__code__, namespace.get("__package__")))

    def _of_files(self, names: Iterable[str]) -> list[Any]:
        sources = dependencies.ModuleSources()
        for name in names:
            sources.add(name)
        return [
            (name, source.content if source.is_compiled else dependencies.compiled(source))
            for name, source in sorted(sources.found.items())
        ]

    def _reduced(self, value: Any) -> list[Any]:
        reducer = self._reducers.get(type(value))
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:
            # Pickling it has raised already, unless it lies where a pickle does not look.
            return []
        if isinstance(reduced, str):
            return [getattr(value, "__module__", None), reduced]
        return [[*each] if isinstance(each, Iterator) else each for each in reduced]
