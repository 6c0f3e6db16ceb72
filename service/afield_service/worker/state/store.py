"""A context's tensors on one worker, and the failures that stand in place of some."""

import math
import weakref
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from afield_core.errors import ContextLostError, ProtocolError
from afield_core.failure import Failure
from afield_core.ops.layout import storage_of as storage_of
from afield_core.ops.variables import Cell
from afield_core.spec import Array
from afield_proto.encoding.codec import Outcome
from afield_proto.kept import TORN
from afield_proto.shares import SHARE_MODULUS
from afield_proto.v1.stream_pb2 import LostWrites, Usage

_REMEMBERED = 1000
_TORN = (
    "the last client of this name ended before a write had reached all of this spread tensor's "
    "pieces, so its values are lost. Overwrite all of it, or make it again."
)


@dataclass
class SkippedWrites:
    """The writes that were skipped because of one failure, until the client raises that failure."""

    failure: Failure
    # Its own id, and for a cancel those of the scopes that may raise it.
    raised_as: set[int]
    count: int = 0
    later_failures: list[int] = field(default_factory=list)

    def add(self, cause: Failure) -> None:
        self.count += 1
        if cause.id != self.failure.id and len(self.later_failures) < _REMEMBERED:
            self.later_failures.append(cause.id)


@dataclass
class _Poison:
    """The mark on a storage whose last write failed, which makes reads of it fail."""

    failure: Failure
    watch: weakref.ref[Array]
    # Set if the values are whole, and only lack these writes.
    skipped: SkippedWrites | None = None
    # Ops go on using it, and only a read by the client fails: a variable, and what comes of it.
    is_usable: bool = False
    # A flag for each part of the storage that has been overwritten since.
    written: Array | None = None
    # The sum of the shares of the joint writes that it has cost. With any, only a SETTLE lifts it.
    shares: int | None = None
    is_raised: bool = False

    def note_lost_write(self) -> None:
        self.written = None
        if self.is_raised:
            # The error that the program has had did not tell of this one.
            self.skipped = None


class Store:
    """Tensors by id, each an array or a failure, and the poison of failed writes.

    A context's store is changed by the thread that holds the executor's lock. Other threads count
    its bytes from a copy, and a freed storage drops its poison on any thread.
    """

    def __init__(self, *, counts_shared: bool = False) -> None:
        self._counts_shared = counts_shared
        self.arrays: dict[int, Array] = {}
        self.failures: dict[int, Failure] = {}
        # Storages whose last write failed, by `id`. It is nearly always empty.
        self.poisoned: dict[int, _Poison] = {}
        # By the failure's id.
        self.skipped = weakref.WeakValueDictionary[int, SkippedWrites]()
        # The ids of the latest failures that the program has been given.
        self.raised: dict[int, None] = {}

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

    def alias(self, tensor_id: int, source_id: int) -> None:
        self.put(tensor_id, self.get(source_id, even_if_poisoned=True))

    def get(self, tensor_id: int, *, even_if_poisoned: bool = False) -> Outcome:
        array = self.arrays.get(tensor_id)
        if array is None:
            if tensor_id not in self.failures:
                raise ProtocolError(f"there is no tensor {tensor_id}")
            return self.failures[tensor_id]
        return (not even_if_poisoned and self.poison_of(array)) or array

    def read(self, tensor_id: int) -> Outcome:
        """What the client gets for it."""
        outcome = self.get(tensor_id)
        if not isinstance(outcome, Failure) and (skipped := self.skipped_on(outcome)):
            outcome = skipped.failure
        return self.with_skipped_count(outcome)

    def with_skipped_count(self, outcome: Outcome) -> Outcome:
        """A failure, with the writes that it has made be skipped so far."""
        if isinstance(outcome, Failure) and (skipped := self.skipped.get(outcome.id)):
            covers = tuple(skipped.later_failures)
            return outcome._replace(skipped_writes=skipped.count, covers=covers)
        return outcome

    def poison_at(self, tensor_id: int) -> _Poison | None:
        array = self.arrays.get(tensor_id)
        return None if array is None else self.poisoned.get(id(storage_of(array)))

    def poison_of(self, array: Array) -> Failure | None:
        poison = self.poisoned.get(id(storage_of(array))) if self.poisoned else None
        return poison.failure if poison and not poison.is_usable else None

    def skipped_on(self, array: Array) -> SkippedWrites | None:
        poison = self.poisoned.get(id(storage_of(array))) if self.poisoned else None
        return poison.skipped if poison else None

    def poison(self, array: Array, failure: Failure, skipped: SkippedWrites | None = None) -> None:
        """Fail its storage, for every alias.

        That lasts until all of it is overwritten or, after a `skipped` write, until it is raised.
        """
        storage = storage_of(array)
        if self.poison_of(storage):
            self.poisoned[id(storage)].note_lost_write()
        else:
            self.poisoned[id(storage)] = _Poison(failure, self._watch(storage), skipped)

    def mark(self, array: Array, skipped: SkippedWrites) -> None:
        """Have the client's reads of its storage fail, until the failure has been raised."""
        storage = storage_of(array)
        if id(storage) not in self.poisoned:
            self.poisoned[id(storage)] = _Poison(
                skipped.failure, self._watch(storage), skipped, is_usable=True
            )

    def note_raised(self, raised_id: int) -> None:
        self.raised[raised_id] = None
        if len(self.raised) > _REMEMBERED:
            del self.raised[next(iter(self.raised))]
        for key, poison in self.poisoned.copy().items():
            if poison.skipped and raised_id in poison.skipped.raised_as:
                poison.is_raised = True
                if poison.shares is None:
                    self.poisoned.pop(key, None)

    def note_joint(self, tensor_id: int, share: int) -> None:
        """The write to it that has just failed, or been skipped, was a joint one."""
        poison = self.poisoned[id(storage_of(self.arrays[tensor_id]))]
        poison.shares = ((poison.shares or 0) + share) % SHARE_MODULUS

    def lost_writes(self, tensor_id: int) -> LostWrites:
        poison = self.poison_at(tensor_id)
        if poison is None or poison.shares is None:
            return LostWrites()
        return LostWrites(
            are_any=True,
            shares=poison.shares,
            is_raised=poison.is_raised,
            is_broken=not poison.skipped,
        )

    def settle(self, tensor_id: int, source_id: int) -> None:
        """Lift its poison, or fail it as the source has failed, until it is overwritten."""
        failure: Outcome | None = None
        if source_id:
            failure = (
                Failure.of(ContextLostError(_TORN)) if source_id == TORN else self.get(source_id)
            )
        if (array := self.arrays.get(tensor_id)) is not None:
            self.poisoned.pop(id(storage_of(array)), None)
            if isinstance(failure, Failure):
                self.poison(array, failure._replace(skipped_writes=0))

    def _watch(self, storage: Array) -> weakref.ref[Array]:
        key, poisoned = id(storage), self.poisoned
        return weakref.ref(storage, lambda _: poisoned.pop(key, None))

    def note_overwrite(self, target: Array, assign_true: Callable[[Array], Any]) -> None:
        """Replay a write on flags laid out like the storage. Once all are set, the poison goes."""
        storage = storage_of(target)
        poison = self.poisoned[id(storage)]
        if poison.written is None:
            poison.written = np.zeros(storage.size, bool)
        if target.size:
            # A view such as `real` may have narrower elements, and the flags are then split.
            offset = target.ctypes.data - storage.ctypes.data
            before = storage.nbytes // poison.written.size
            unit = math.gcd(before, offset, target.itemsize, *target.strides)
            if unit < before:
                poison.written = poison.written.repeat(before // unit)
            offset //= unit
            strides = [stride // unit for stride in target.strides]
            for part in range(target.itemsize // unit):
                assign_true(np.ndarray(target.shape, bool, poison.written, offset + part, strides))
        if poison.written.all():
            del self.poisoned[id(storage)]

    def usage(self) -> Usage:
        return Usage(
            live_tensors=len(self),
            live_bytes=held_bytes(list(self.arrays.values()), self._counts_shared),
        )

    def keep_only(self, tensor_ids: Set[int]) -> None:
        """For the end of a context. The next one's client has seen none of the failures."""
        for tensor_id in [*self.arrays.keys() - tensor_ids, *self.failures.keys() - tensor_ids]:
            self.release(tensor_id)
        for tensor_id in tensor_ids - self.arrays.keys() - self.failures.keys():
            why = ContextLostError("its context had ended before this tensor was computed")
            self.failures[tensor_id] = Failure.of(why)
        self.raised.clear()
        for skipped in self.skipped.values():
            skipped.raised_as = {skipped.failure.id}


def held_bytes(arrays: Iterable[Array], counts_shared: bool = False) -> int:
    """A variable in a container is not the context's, and counts only if asked for."""
    storages = (
        each.value if type(each) is Cell and (counts_shared or not each.shared_as) else each
        for each in map(storage_of, arrays)
    )
    return sum({id(storage): storage.nbytes for storage in storages}.values())
