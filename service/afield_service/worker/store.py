"""A context's tensors on one worker, and the failures that stand in place of some."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from afield_core.errors import ProtocolError
from afield_core.failure import Failure
from afield_core.spec import Array
from afield_core.variables import Cell
from afield_proto.codec import Outcome
from afield_proto.v1.stream_pb2 import Usage


def storage_of(array: Array) -> Array:
    """The array that owns the memory which `array` views."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Bundle(np.ndarray[Any, Any]):
    """A tensor that carries a function's results until the client has learnt how many there are."""

    results: list[Array]

    @classmethod
    def pack(cls, count: Array, results: list[Array]) -> Array:
        bundle = count.view(cls).copy()
        bundle.results = results
        return np.asarray(bundle)

    @staticmethod
    def unpack(count: Array) -> list[Array]:
        bundle = storage_of(count)
        if not isinstance(bundle, Bundle):
            raise TypeError("the tensor carries no results")
        results, bundle.results = bundle.results, []
        return results


@dataclass
class _Damage:
    failure: Failure
    watch: weakref.ref[Array]
    # A flag for each scalar of the storage that has been overwritten since.
    mended: Array | None = None


class Store:
    def __init__(self, *, counts_shared: bool = False) -> None:
        self._counts_shared = counts_shared
        self.arrays: dict[int, Array] = {}
        self.failures: dict[int, Failure] = {}
        # Storages whose last write failed, by `id`. It is nearly always empty.
        self.damaged: dict[int, _Damage] = {}

    def __len__(self) -> int:
        return len(self.arrays) + len(self.failures)

    def release(self, tensor_id: int) -> None:
        if self.arrays.pop(tensor_id, None) is None:
            self.failures.pop(tensor_id, None)

    def put(self, tensor_id: int, outcome: Outcome) -> None:
        if isinstance(outcome, Failure):
            self.failures[tensor_id] = outcome
        else:
            self.arrays[tensor_id] = outcome

    def get(self, tensor_id: int, *, even_if_damaged: bool = False) -> Outcome:
        array = self.arrays.get(tensor_id)
        if array is None:
            if tensor_id not in self.failures:
                raise ProtocolError(f"there is no tensor {tensor_id}")
            return self.failures[tensor_id]
        return (not even_if_damaged and self.damage_of(array)) or array

    def damage_of(self, array: Array) -> Failure | None:
        damage = self.damaged.get(id(storage_of(array))) if self.damaged else None
        return damage.failure if damage else None

    def damage(self, array: Array, failure: Failure) -> None:
        """Fail the storage of `array`, for every alias, until all of it is overwritten."""
        storage, damaged = storage_of(array), self.damaged
        key = id(storage)
        if key in damaged:
            damaged[key].mended = None
        else:
            damaged[key] = _Damage(failure, weakref.ref(storage, lambda _: damaged.pop(key, None)))

    def note_overwrite(self, target: Array, assign_true: Callable[[Array], Any]) -> None:
        """Replay a write on flags laid out like the storage, and mend it once all are set."""
        storage = storage_of(target)
        damage = self.damaged[id(storage)]
        # `real` and `imag` view half of an element each.
        parts = 2 if storage.dtype.kind == "c" else 1
        unit = storage.itemsize // parts
        if damage.mended is None:
            damage.mended = np.zeros(storage.size * parts, bool)
        if target.size:
            offset = (target.ctypes.data - storage.ctypes.data) // unit
            strides = [stride // unit for stride in target.strides]
            for part in range(target.itemsize // unit):
                assign_true(np.ndarray(target.shape, bool, damage.mended, offset + part, strides))
        if damage.mended.all():
            del self.damaged[id(storage)]

    def usage(self) -> Usage:
        return Usage(
            live_tensors=len(self),
            live_bytes=held_bytes(list(self.arrays.values()), self._counts_shared),
        )

    def clear(self) -> None:
        self.arrays.clear()
        self.failures.clear()


def held_bytes(arrays: Iterable[Array], counts_shared: bool = False) -> int:
    """A variable in a container is not the context's, and counts only if asked for."""
    storages = (
        each.value if type(each) is Cell and (counts_shared or not each.shared_as) else each
        for each in map(storage_of, arrays)
    )
    return sum({id(storage): storage.nbytes for storage in storages}.values())
