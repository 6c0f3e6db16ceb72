"""`Device`, `DeviceGroup` and `Worker`, the user's view of where tensors live."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from afield_core.errors import WrongContextError
from afield_core.units import parse_size

if TYPE_CHECKING:
    from afield._runtime.session import Session
    from afield._runtime.stream.worker_stream import WorkerStream

SPREAD_ABOVE = 4 * 2**20


class Device:
    """A place where tensors live. Take one from `ctx.devices`."""

    __slots__ = ("_index", "_session", "_spreads_from", "_stream", "kind", "name")

    def __init__(self, session: Session, stream: WorkerStream, index: int) -> None:
        self._session, self._stream, self._index = session, stream, index
        # The bytes from which a result is cut into pieces.
        self._spreads_from = math.inf
        self.kind = stream.info.devices[index]
        self.name = f"{stream.info.name}/{self.kind}"

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: dict[int, Any]) -> Device:
        return self

    def __reduce__(self) -> Any:
        raise TypeError(f"the device {self} belongs to an open context, and cannot be pickled")


class DeviceGroup(Device):
    """Several devices that act as one. A result of `spread_above` or more is spread over them.

    A smaller one lies on the first. Groups of the same devices and size are the same object.
    """

    # To the dispatch of an op on small tensors, it is its first device under another name.
    __slots__ = ("_devices", "spread_above")
    _devices: tuple[Device, ...]
    spread_above: int

    def __new__(cls, devices: Iterable[Device], spread_above: int | str = "4MiB") -> DeviceGroup:
        if isinstance(devices, Device) or not (members := (*map(require_device, devices),)):
            raise ValueError("a group takes a list of one or more devices, such as ctx.devices")
        if any(type(each) is DeviceGroup for each in members):
            raise ValueError("a group cannot hold another. Pass that one's .devices.")
        if len({each._session for each in members}) > 1:
            raise WrongContextError("the devices of a group must all be of one context")
        try:
            least = 0 if str(spread_above).strip() == "0" else parse_size(spread_above)
        except ValueError as error:
            raise ValueError(f"spread_above: {error}") from None
        group, first = object.__new__(cls), members[0]
        Device.__init__(group, first._session, first._stream, first._index)
        group._devices, group.spread_above = members, least
        group._spreads_from = least if len(members) > 1 else math.inf
        group.name = f"group({', '.join(each.name for each in members)})"
        first._session.failures.has_pieces = True
        return first._session.groups.setdefault((members, least), group)

    def __init__(self, devices: Iterable[Device], spread_above: int | str = "4MiB") -> None:
        pass

    @property
    def devices(self) -> list[Device]:
        """Its members, in the order in which they get a tensor's pieces."""
        return list(self._devices)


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
