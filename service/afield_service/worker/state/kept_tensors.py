"""The tensors that a named context keeps on this worker."""

from collections.abc import Callable, Iterable

from afield_core.errors import ProtocolError
from afield_proto import limits
from afield_proto.v1.stream_pb2 import KeptTensor
from afield_service.worker.state.memory import Account, Memory
from afield_service.worker.state.store import Store

_ENTRY_BYTES = 16 * 2**10


class KeptTensors:
    """One name's table of kept tensors, and the store that its contexts hand on to each other.

    The thread that receives the holder's stream changes the table. Other threads read copies, so
    there is no lock.
    """

    def __init__(self, name: str, memory: Memory, on_change: Callable[[], None]) -> None:
        self.account = Account(memory, Store(), f"context {name!r}")
        self._on_change = on_change
        self._by_key: dict[str, KeptTensor] = {}

    def __len__(self) -> int:
        return len(self._by_key)

    @property
    def entries(self) -> list[KeptTensor]:
        return list(self._by_key.copy().values())

    @property
    def ids(self) -> set[int]:
        return {entry.id for entry in self.entries}

    def change(self, changes: Iterable[KeptTensor]) -> None:
        for change in changes:
            if not change.id:
                self._by_key.pop(change.key, None)
                continue
            if change.ByteSize() > _ENTRY_BYTES:
                raise ProtocolError(f"a kept tensor is described in at most {_ENTRY_BYTES} bytes")
            if change.key not in self._by_key:
                limits.require_room(self._by_key, limits.KEPT_TENSORS, "kept tensors")
            # A copy, since a part of a message keeps all of that alive.
            self._by_key[change.key] = KeptTensor.FromString(change.SerializeToString())
        self._on_change()
