"""The state that enclosing `with` blocks set for this thread or task, such as the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from afield._runtime.device import Device, require_device

if TYPE_CHECKING:
    from afield._array.tensor import Tensor
    from afield._dispatch.recording import Recorder
    from afield._runtime.cancel_scope import CancelScope
    from afield._tracing.trace import Trace


@dataclass
class Ambient:
    """The cancel scope, device, tapes and trace in force, as one value that an op reads once.

    It is replaced and never changed. A named tuple would be four times as slow to read.
    """

    scope: CancelScope | None = None
    outer_scopes: tuple[CancelScope | None, ...] = ()
    device: Device | None = None
    forbids_downloads: bool = False
    forbids_gathers: bool = False
    tapes: tuple[Recorder, ...] = ()
    trace: Trace | None = None
    # While a gradient rule from inside a traced function runs: the call's tensors, by traced id.
    bindings: Mapping[int, Tensor] | None = None


_NOTHING = Ambient()
current: ContextVar[Ambient] = ContextVar("afield", default=_NOTHING)


def change(**fields: Any) -> None:
    current.set(Ambient(**vars(current.get()) | fields))


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    before = {name: getattr(current.get(), name) for name in fields}
    try:
        change(**fields)
        yield
    finally:
        change(**before)


def device(where: Device | None, /) -> contextlib.AbstractContextManager[None]:
    """Run the block's ops on this device. With None, each runs where its operands are."""
    return changed(device=None if where is None else require_device(where))


def forbid_downloads() -> contextlib.AbstractContextManager[None]:
    """Make an error of each implicit download in the block, such as `numpy.asarray(x)`.

    Reads that are asked for by name stay allowed: `numpy()`, `item()`, `float(x)` and the like.
    """
    return changed(forbids_downloads=True)


def forbid_gathers() -> contextlib.AbstractContextManager[None]:
    """Make an error of each op in the block that has to bring a spread tensor to one worker.

    It concerns tensors of their group's `spread_above` or more. `to_device` stays allowed.
    """
    return changed(forbids_gathers=True)
