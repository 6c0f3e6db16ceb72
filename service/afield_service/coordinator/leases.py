"""Tracks the open contexts, each of which lasts while its client renews its lease."""

import hmac
from collections.abc import Iterator
from dataclasses import dataclass, field

from afield_core.errors import ContextLostError
from afield_proto.v1.cluster_pb2 import Lease

_REMEMBERED_ENDINGS = 10_000


@dataclass
class OpenContext:
    """The coordinator's record of one context: its lease, and which workers hold part of it."""

    lease: Lease
    renewed_at: float
    # The incarnations of the workers that hold some of its state.
    holders: set[int] = field(default_factory=set)
    # The client's open Watch calls.
    watches: int = 0
    was_watched: bool = False


class Leases:
    """The table of open contexts, which also remembers why recent ones ended.

    A context whose lease has run out is dormant: its tensors stay until its retention ends too. It
    does no I/O: its caller passes in the events and the time. Only the coordinator's event loop
    uses it, so it has no lock.
    """

    def __init__(self) -> None:
        self._open: dict[int, OpenContext] = {}
        self._endings: dict[int, str] = {}
        # Open ones whose lease has run out, the longest silent first.
        self.dormant: dict[int, OpenContext] = {}
        # A name has two only for a moment, when a restart has brought an earlier holder back.
        self.by_name: dict[str, dict[int, OpenContext]] = {}

    def __iter__(self) -> Iterator[OpenContext]:
        return iter(list(self._open.values()))

    def __len__(self) -> int:
        return len(self._open)

    def is_unknown(self, context_id: int) -> bool:
        return context_id not in self._open and context_id not in self._endings

    def adopt(self, lease: Lease, now: float) -> OpenContext:
        """Open a new context, or one from before a restart. A known one is not renewed by this."""
        if self.is_unknown(lease.context_id):
            context = self._open[lease.context_id] = OpenContext(lease, now)
            if lease.name:
                self.by_name.setdefault(lease.name, {})[lease.context_id] = context
        return self.find(lease.context_id, lease.context_key)

    def find(self, context_id: int, key: bytes | None) -> OpenContext:
        context = self._open.get(context_id)
        if context and (key is None or hmac.compare_digest(key, context.lease.context_key)):
            return context
        raise ContextLostError(self.why_gone(context_id))

    def why_gone(self, context_id: int) -> str:
        ending = self._endings.get(context_id, "it is not open on this cluster")
        return f"context {context_id:016x} is gone: {ending}. Connect again."

    def client_of(self, context_id: int) -> str:
        context = self._open.get(context_id)
        return context.lease.client if context else ""

    def end(self, context_id: int, reason: str) -> OpenContext:
        self._endings[context_id] = reason
        if len(self._endings) > _REMEMBERED_ENDINGS:
            del self._endings[next(iter(self._endings))]
        self.dormant.pop(context_id, None)
        context = self._open.pop(context_id)
        if name := context.lease.name:
            del self.by_name[name][context_id]
            if not self.by_name[name]:
                del self.by_name[name]
        return context

    def renew(self, context: OpenContext, now: float) -> bool:
        """True if it was dormant."""
        context.renewed_at = now
        return self.dormant.pop(context.lease.context_id, None) is not None

    def note_seen(self, context_id: int, at: float) -> None:
        """A worker was moving data with its client, whose renewals may be waiting behind that."""
        if context := self._open.get(context_id):
            context.renewed_at = max(context.renewed_at, at)

    def lapse(self, now: float) -> list[OpenContext]:
        """Those that have just become dormant. Call `expire` first."""
        lapsed = {
            context_id: context
            for context_id, context in self._open.items()
            if now - context.renewed_at > context.lease.duration_s
            and context_id not in self.dormant
        }
        self.dormant |= lapsed
        return list(lapsed.values())

    def expire(self, now: float) -> list[OpenContext]:
        return [
            self.end(context.lease.context_id, _expiry_of(context.lease))
            for context in self
            if now - context.renewed_at > context.lease.duration_s + context.lease.retention_s
        ]


def _expiry_of(lease: Lease) -> str:
    kept = f", and its tensors were kept for {lease.retention_s:g} s more"
    return f"its lease of {lease.duration_s:g} s expired{kept if lease.retention_s else ''}"
