"""`Device` and `Worker`, the user's view of where tensors live."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from afield._runtime.session import Session
    from afield._runtime.stream.worker_stream import WorkerStream


class Device:
    """A place where tensors live. Take one from `ctx.devices`."""

    __slots__ = ("_index", "_session", "_stream", "kind", "name")

    def __init__(self, session: Session, stream: WorkerStream, index: int) -> None:
        self._session, self._stream, self._index = session, stream, index
        self.kind = stream.info.devices[index]
        self.name = f"{stream.info.name}/{self.kind}"

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: dict[int, Any]) -> Device:
        return self

    def __reduce__(self) -> Any:
        raise TypeError(f"the device {self} belongs to an open context, and cannot be pickled")


@dataclass(frozen=True)
class Worker:
    """A process that holds tensors."""

    name: str
    host: str
    pid: int
    devices: list[Device] = field(hash=False)


def require_device(candidate: object) -> Device:
    if not isinstance(candidate, Device):
        raise ValueError(f"{candidate!r:.80} is not a device. Take one from ctx.devices.")
    return candidate
