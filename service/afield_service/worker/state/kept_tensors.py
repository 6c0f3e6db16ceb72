"""The tensors that a named context keeps on this worker."""

from collections.abc import Callable, Iterable, Mapping

from afield_core.errors import ProtocolError
from afield_proto import limits
from afield_proto.v1.stream_pb2 import KeptTensor
from afield_service.worker.state.memory import Account, Memory
from afield_service.worker.state.store import Store


class KeptTensors:
    """One name's table of kept tensors, and the store that its contexts hand on to each other.

    The thread that receives the holder's stream changes the table. Other threads read copies, so
    there is no lock.
    """

    def __init__(self, name: str, memory: Memory, on_change: Callable[[], None]) -> None:
        self.account = Account(memory, Store(), f"context {name!r}")
        self._on_change = on_change
        self._entries: dict[tuple[str, int], KeptTensor] = {}
        # For each memory of which pieces are kept here: the latest `Piece.writes`.
        self._writes: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def entries(self) -> list[KeptTensor]:
        entries, writes = list(self._entries.copy().values()), self._writes.copy()
        for place, entry in enumerate(entries):
            if (latest := writes.get(entry.piece.memory, 0)) > entry.piece.writes:
                entries[place] = _copy(entry)
                entries[place].piece.writes = latest
        return entries

    @property
    def ids(self) -> set[int]:
        return {entry.id for entry in self._entries.copy().values()}

    def change(self, changes: Iterable[KeptTensor]) -> None:
        has_lost_pieces = False
        for change in changes:
            place = change.key, change.slot
            if place in self._entries:
                has_lost_pieces |= self._entries[place].HasField("piece")
            if not change.id:
                self._entries.pop(place, None)
                continue
            if change.ByteSize() > (most := limits.KEPT_ENTRY_BYTES):
                raise ProtocolError(f"a kept tensor is described in at most {most} bytes")
            if place not in self._entries:
                limits.require_room(self._entries, limits.KEPT_ENTRIES, "kept tensors and pieces")
            # A copy, since a part of a message keeps all of that alive.
            self._entries[place] = _copy(change)
            if change.HasField("piece"):
                memory = change.piece.memory
                self._writes[memory] = max(change.piece.writes, self._writes.get(memory, 0))
        if has_lost_pieces:
            memories = {entry.piece.memory for entry in self._entries.copy().values()}
            self._writes = {x: count for x, count in self._writes.items() if x in memories}
        self._on_change()

    def note_writes(self, counts: Mapping[int, int], *, have_arrived: bool) -> None:
        """Until they have arrived, each count stays at the odd number before it."""
        for memory, count in counts.items():
            if memory in self._writes:
                count = count if have_arrived else (count - 1) | 1
                self._writes[memory] = max(count, self._writes[memory])


def _copy(entry: KeptTensor) -> KeptTensor:
    return KeptTensor.FromString(entry.SerializeToString())
