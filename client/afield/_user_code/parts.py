"""Pickles a call with its large values apart, so that each is sent again only when it changes."""

import functools
import io
import itertools
import marshal
import pickle
import random
from types import CodeType
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._runtime.waiting import next_id
from afield._user_code import stand_ins
from afield._user_code.pickling import CodePickler, ResourceName, WorkerCall, WorkerFunction
from afield_proto.encoding import own_code

# Smaller values stay in the pickle. Those up to the second size share a part with their neighbours.
_APART_BYTES = 2**10
_PART_BYTES = 2**16
_APART_ITEMS = 32
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
# What pickle asks about on its way through complex numbers and NumPy's scalars.
_NUMBERS = (complex, np.number, np.bool, np.dtype)
_MAKE_NUMBERS = (complex, np.dtype, np.float64().__reduce__()[0])
# By id: a number for each of the last ones, and the generator, which keeps the id its own.
_generators: dict[int, tuple[int, Any]] = {}


class _PlainPickler(pickle.Pickler):
    """A pickler that takes only numbers, strings and Python's own containers of them."""

    def reducer_override(self, value: Any) -> Any:
        if any(value is each for each in _MAKE_NUMBERS) or isinstance(value, _NUMBERS):
            return NotImplemented
        raise pickle.PicklingError


class CallPickler(CodePickler):
    """Pickles a function and its arguments, with large values in parts of their own.

    Tensors and resources stay where they are, and are named in the pickle.
    """

    def __init__(self, *, sets_containers_apart: bool) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, stand_ins.current())
        self.tensors: dict[int, tuple[int, Tensor]] = {}
        self.resources: dict[ResourceName, None] = {}
        self.parts: list[memoryview | bytearray] = []
        self._sets_containers_apart = sets_containers_apart
        self._texts: set[str] = set()
        self._takes_tensors, self._sets_apart = False, True
        # While it pickles arguments: their arrays.
        self._arrays: list[Any] | None = None
        self._open_parts: dict[int, int] = {}
        self._apart: dict[int, tuple[Any, tuple[int, ...] | None]] = {}
        # The mutable containers in the pickle, and the ids of those inside each value set apart.
        self._inside: dict[int, Any] = {}
        self._outside: list[set[int]] = []

    def pickle_call(self, function: Any, bound: Any, arguments: Any) -> tuple[bytes, bytes]:
        """What tends to be the same from call to call, and the rest, as runs of pickles."""
        self.dump(function)
        self._dump_bindings()
        self._takes_tensors = True
        arrays: list[Any] = []
        self._dump_arguments("bound", bound, arrays)
        lasting = self._file.tell()
        self._open_parts.clear()
        self._sets_apart = False
        self._dump_arguments("arguments", arguments, arrays)
        self.dump(WorkerCall("keep", "arrays", arrays))
        data = self._file.getvalue()
        return data[:lasting], data[lasting:]

    @property
    def has_split_an_object(self) -> bool:
        """Whether one list, say, is in two pickles, which would make two lists of it."""
        groups = [self._inside.keys(), *self._outside]
        return len(set().union(*groups)) < sum(map(len, groups))

    def _dump_arguments(self, key: str, arguments: Any, arrays: list[Any]) -> None:
        self._arrays = arrays
        self.dump(WorkerCall("keep", key, arguments))
        self._arrays, self._sets_apart = None, True
        self._dump_bindings()

    def _dump_bindings(self) -> None:
        self.import_any_of(self._texts)
        while bindings := self.bindings():
            self.dump(WorkerCall("bind", bindings))

    def reducer_override(self, value: Any) -> Any:
        kinds = np.random.Generator, np.random.RandomState, random.Random
        is_seeded = issubclass(type(value), kinds) and type(value) is not random.SystemRandom
        if is_seeded and self._sets_apart:
            # Built anew for each call, it would give each call the same numbers.
            number, _ = _generators.pop(id(value), (next_id(), value))
            _generators[id(value)] = number, value
            for oldest in list(_generators)[: -own_code.GENERATORS_KEPT]:
                _generators.pop(oldest, None)
            return WorkerFunction("generator"), (number, pickle.dumps(value, 5))
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        kind = type(value)
        if kind is str or kind is bytes:
            if len(value) >= _APART_BYTES:
                return self._set_apart(value)
            if kind is str:
                self._texts.add(value)
        elif kind in _CONTAINERS:
            is_long = self._sets_containers_apart and len(value) >= _APART_ITEMS
            if is_long and (place := self._set_apart(value)):
                return place
            if kind is not tuple and kind is not frozenset:
                self._inside[id(value)] = value
        elif kind is WorkerFunction:
            return own_code.FUNCTION, value.name
        elif kind is CodeType:
            data = _marshalled(value, value.co_filename, value.co_linetable)
            return self._place(own_code.CODE, data)
        elif kind is pickle.PickleBuffer:
            if self._sets_apart and value.raw().nbytes >= _APART_BYTES:
                return *self._place(own_code.BUFFER, value.raw()), value.raw().readonly
        elif isinstance(value, Tensor):
            if self._takes_tensors:
                number = self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
                return own_code.TENSOR, number
            if id(value) not in self.stand_ins:
                raise TypeError(stand_ins.TENSOR_OUTSIDE)
        elif isinstance(value, ResourceName):
            self.resources[value] = None
            return own_code.RESOURCE, value.name, value._instance
        elif self._arrays is not None and isinstance(value, np.ndarray):
            self._arrays.append(value)
        return None

    def _set_apart(self, value: Any) -> tuple[int, ...] | None:
        if id(value) not in self._apart:
            data = _plain_pickle(value) if self._sets_apart else b""
            place = self._place(own_code.DATA, data) if len(data) >= _APART_BYTES else None
            self._apart[id(value)] = value, place
            if place and type(value) in _CONTAINERS:
                self._outside.append(_mutables_in(value))
        return self._apart[id(value)][1]

    def _place(self, kind: int, data: bytes | memoryview) -> tuple[int, ...]:
        """Its kind, its part, and where in that it starts and stops."""
        if len(data) >= _PART_BYTES:
            self.parts.append(memoryview(data))
            return kind, len(self.parts) - 1, 0, len(data)
        if kind not in self._open_parts or len(self.parts[self._open_parts[kind]]) >= _PART_BYTES:
            self._open_parts[kind] = len(self.parts)
            self.parts.append(bytearray())
        part = self.parts[self._open_parts[kind]]
        assert isinstance(part, bytearray)
        part += data
        return kind, self._open_parts[kind], len(part) - len(data), len(part)


def _plain_pickle(value: Any) -> bytes:
    """Empty if the value is not plain."""
    file = io.BytesIO()
    try:
        _PlainPickler(file, protocol=5).dump(value)
    except pickle.PicklingError:
        return b""
    return file.getvalue()


def _mutables_in(container: Any) -> set[int]:
    found, level = dict[int, Any](), {id(container): container}
    while level:
        found |= level
        members = (each.values() if type(each) is dict else each for each in level.values())
        items = list(itertools.chain.from_iterable(members))
        if _CONTAINERS.isdisjoint(map(type, items)):
            break
        level = {id(x): x for x in items if type(x) in _CONTAINERS and id(x) not in found}
    return {key for key, each in found.items() if type(each) in (list, dict, set)}


@functools.lru_cache(4096)
def _marshalled(code: CodeType, *where: Any) -> bytes:
    """`where` is for the cache, since equal code objects can differ in their file and lines."""
    # Later versions of the format depend on reference counts, so equal code could differ.
    return marshal.dumps(code, 2)
