"""Passes arrays through shared memory, between two ends of a stream that are on one host.

The sender copies an array into a segment of its own and lends it. The receiver returns the segment
once it has copied the array out or, if it kept the array where it was, freed it. If it keeps many,
it tells the sender that the oldest will not come back, and both close them.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from afield_core import blocks
from afield_core.dtypes import canonical
from afield_core.errors import ProtocolError, WorkerLostError
from afield_core.spec import Array, Spec
from afield_proto.encoding import codec
from afield_proto.shm.pool import Pool, WhenFreed, finalize, storage_in
from afield_proto.shm.segments import CAN_BE_LENT, REUSABLE_SEGMENTS, Segment
from afield_proto.v1 import stream_pb2 as pb

# Each holds a descriptor.
_MOST_LENT = 128
_MAPPINGS_KEPT = 8


class Sharing:
    """One stream end's record of the shared segments that it has lent and borrowed.

    The thread that sends, the thread that receives and finalizers on any thread all use it. They
    take no lock for its tables: each change is one atomic operation, and whoever removes a loan
    ends it. `_keeping` only orders the return of a segment against a fork.
    """

    _lent_by_process: ClassVar[set[str]] = set()
    # By name, with where each came from. One may outlive its stream.
    _borrowed_by_process: ClassVar[dict[str, tuple["Sharing", Segment]]] = {}
    # One for each fork that is under way.
    _forks: ClassVar[list[None]] = []
    # A `kept` message must not be sent after that segment's `returned`: it would end the next loan.
    _keeping = threading.RLock()

    def __init__(
        self,
        post: Callable[[pb.Envelope], None],
        on_verdict: Callable[[], object],
        is_allowed: bool,
        when_freed: WhenFreed = finalize,
    ) -> None:
        self._post, self._on_verdict, self._when_freed = post, on_verdict, when_freed
        self._is_allowed = is_allowed and CAN_BE_LENT
        # None until the other end has said whether it can map our segments.
        self.can_lend: bool | None = None if self._is_allowed else False
        self._probe: Segment | None = None
        self._was_probed = False
        self._pool = Pool(Segment.create)
        self._lent: dict[str, Segment] = {}
        # A mapping that is kept costs no page faults the next time.
        self._mapped: dict[str, Segment] = {}

    @property
    def lent_sizes(self) -> list[int]:
        return [segment.nbytes for segment in list(self._lent.values())]

    def offer(self) -> None:
        if self.can_lend is None:
            try:
                self._probe = Segment.create(1)
                self._post(pb.Envelope(probes=[self._probe.reference]))
            except OSError:
                self._set_can_lend(False)

    def read(self, envelope: pb.Envelope) -> None:
        if envelope.probes and not self._was_probed:
            self._was_probed = True
            self._post(pb.Envelope(verdicts=[self._is_allowed and _can_map(envelope.probes[0])]))
        for verdict in envelope.verdicts:
            self._set_can_lend(verdict and self._is_allowed)
        # First, since a kept segment's array may be freed in time for the same envelope.
        for name in envelope.kept:
            self._end_loan(name)
        for name in envelope.returned:
            if segment := self._end_loan(name):
                self._pool.give_back(segment)

    def lend(self, payload_id: int, array: Array, check: blocks.Check) -> pb.Payload | None:
        """Copy the array into a segment. None if it has to go in chunks instead."""
        if not self.can_lend or len(self._lent_by_process) >= _MOST_LENT:
            return None
        try:
            segment = self._pool.take(array.nbytes)
        except OSError:
            return None
        if not segment.is_affordable:
            return None
        order = list(range(array.ndim)) if array.flags.c_contiguous else _copy_order(array)
        flat = np.frombuffer(segment.memory, canonical(array.dtype), array.size)
        try:
            blocks.copy(blocks.laid_out(flat, array.shape, order), array, check)
        except BaseException:
            # The other end may have it mapped from an earlier use, which would keep its pages.
            segment.discard()
            raise
        self._lent[segment.name] = segment
        self._lent_by_process.add(segment.name)
        if not self.can_lend:
            self.close()
        payload = pb.Payload(id=payload_id, order=order, segment=segment.reference)
        codec.write_spec(array.shape, array.dtype, payload.spec)
        return payload

    def borrow(self, reference: pb.Segment, spec: Spec) -> Array:
        """The flat array in a lent segment, which goes back when the array is freed."""
        if not self._is_allowed:
            raise ProtocolError("this stream does not use shared memory")
        try:
            segment = self._mapped.pop(reference.name, None)
            if segment is None or segment.is_private:
                segment = Segment.open(reference)
        except OSError as error:
            self._post(pb.Envelope(returned=[reference.name]))
            if isinstance(error, FileNotFoundError | ProcessLookupError | PermissionError):
                raise WorkerLostError(
                    f"process {reference.pid} sent this tensor in shared memory, and was lost "
                    "before it was read"
                ) from None
            raise
        if spec.nbytes > segment.nbytes:
            raise ProtocolError("a payload is larger than its segment")
        if segment.is_affordable:
            self._mapped[segment.name] = segment
        if len(self._mapped) > _MAPPINGS_KEPT:
            self._mapped.pop(next(iter(self._mapped)), None)
        self._borrowed_by_process[segment.name] = self, segment
        storage = storage_in(segment.memory, spec.dtype, spec.size)
        self._when_freed(storage, functools.partial(self._give_back, segment.name))
        return storage

    @classmethod
    def may_keep(cls, most: float) -> bool:
        """Whether the array that has just been borrowed may stay in its segment."""
        return len(cls._borrowed_by_process) <= most and not cls._forks

    @classmethod
    def keep_oldest(cls) -> None:
        """Keep all but the newest loans for good. Not for a process that forks with its arrays."""
        for name in list(cls._borrowed_by_process)[:-REUSABLE_SEGMENTS]:
            # Whoever takes a loan out of the table ends it, so it is never returned as well.
            if loan := cls._borrowed_by_process.pop(name, None):
                sharing, segment = loan
                sharing._keep(name)
                segment.close_descriptor()

    def close(self) -> None:
        """What is lent stays with the borrower, and is never written again."""
        self._set_can_lend(False)
        self._lent_by_process.difference_update(list(self._lent))
        self._lent, self._mapped = {}, {}
        self._pool.close()

    def _set_can_lend(self, can_lend: bool) -> None:
        self.can_lend, self._probe = can_lend, None
        self._on_verdict()

    def _end_loan(self, name: str) -> Segment | None:
        if segment := self._lent.pop(name, None):
            self._lent_by_process.discard(name)
        return segment

    def _keep(self, name: str) -> None:
        self._mapped.pop(name, None)
        self._post(pb.Envelope(kept=[name]))

    def _give_back(self, name: str) -> None:
        with self._keeping:
            loan = self._borrowed_by_process.pop(name, None)
        if loan:
            self._post(pb.Envelope(returned=[name]))

    @classmethod
    def _keep_all(cls) -> None:
        """Before a fork: else parent and child would see each other's writes, and the lender's."""
        cls._forks.append(None)
        with cls._keeping:
            for name, (sharing, segment) in list(cls._borrowed_by_process.items()):
                if not segment.is_private:
                    segment.make_private()
                    sharing._keep(name)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=Sharing._keep_all,
        after_in_parent=Sharing._forks.pop,
        after_in_child=Sharing._forks.clear,
    )


def _copy_order(array: Array) -> list[int]:
    return blocks.order_of(blocks.corner(array).copy("K"))


def _can_map(probe: pb.Segment) -> bool:
    with contextlib.suppress(OSError):
        return bool(Segment.open(probe))
    return False
