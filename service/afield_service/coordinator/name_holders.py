"""Decides which client holds each named context.

The workers have what a name keeps, and they report it. This copy of their reports serves to know
what a lost worker had, and to turn away a client that lost its name before a restart.
"""

from collections.abc import Collection, Iterable, Mapping

from afield_proto.kept import Generations, among
from afield_proto.v1.cluster_pb2 import NamedContext, Run
from afield_proto.v1.stream_pb2 import KeptTensor
from afield_service.coordinator.leases import Leases, OpenContext
from afield_service.coordinator.membership import Membership


class NameHolders:
    """The latest generation of each name, and each worker's part of it.

    It does no I/O. Only the coordinator's event loop uses it, so it has no lock.
    """

    def __init__(self, leases: Leases, membership: Membership) -> None:
        self._leases, self._membership = leases, membership
        # By name, and then by incarnation.
        self._parts: dict[str, dict[int, NamedContext]] = {}
        self._begun = Generations()

    @property
    def names(self) -> list[str]:
        """Those that are held, keep a tensor or have a run."""
        for name in list(self._parts):
            self._prune(name)
        return sorted({*self._parts, *self._leases.by_name})

    def holder(self, name: str) -> OpenContext | None:
        holders = self._leases.by_name.get(name, {}).values()
        return max(holders, key=lambda each: each.lease.generation, default=None)

    def begin_generation(self, name: str, parts: Iterable[NamedContext], clock_ns: int) -> int:
        """The clock rises above those that a restart has lost, and that no worker has seen."""
        known = max((part.generation for part in parts), default=0)
        generation = max(clock_ns, 1 + max(known, self._latest(name)))
        self._begun.note(name, generation)
        return generation

    def outdated(self, name: str) -> list[tuple[OpenContext, str]]:
        """The open contexts of that name that must end, each with the reason."""
        latest, parts, found = self._latest(name), self.reported(name), []
        by_worker = self._parts.get(name, {}).items()
        live = [part for worker, part in by_worker if not self._membership.has_lost(worker)]
        for context in self._leases.by_name.get(name, {}).values():
            lease = context.lease
            if lease.generation < latest:
                found.append((context, f"another client has taken its name, {name!r}"))
            elif any(x.generation == lease.generation and not x.is_held for x in live):
                found.append((context, "a worker has given its client up"))
            elif lease.run and any(x.run.id == lease.run and x.run.state for x in parts):
                found.append((context, "its run has ended"))
        return found

    def note(self, worker: int, part: NamedContext) -> None:
        self._parts.setdefault(part.name, {})[worker] = part
        self._prune(part.name)

    def register(
        self, worker: int, parts: Iterable[NamedContext], fences: Mapping[str, int]
    ) -> None:
        """A first report lists all of a worker's names, and their tensors follow."""
        for name, generation in fences.items():
            self._begun.note(name, generation)
        listed = {part.name: part for part in parts}
        for name in [name for name, by_worker in self._parts.items() if worker in by_worker]:
            if name in listed:
                listed[name].tensors.extend(self._parts[name][worker].tensors)
            else:
                self.note(worker, NamedContext(name=name))
        for part in listed.values():
            self.note(worker, part)

    def reported(self, name: str) -> list[NamedContext]:
        return list(self._parts.get(name, {}).values())

    def lost(self, name: str) -> list[NamedContext]:
        """The parts of workers that are gone. They stay until they are forgotten."""
        self._prune(name)
        lost = []
        for worker, part in self._parts.get(name, {}).items():
            if self._membership.has_lost(worker):
                part.is_held = part.is_busy = False
                for entry in part.tensors:
                    entry.loss = self._membership.loss_of(worker)
                if part.run.id and part.run.state == Run.RUNNING:
                    part.run.state = Run.LOST
                    part.run.reason = self._membership.loss_of(worker)
                lost.append(part)
        return lost

    def forget_lost(self, name: str, removed: Collection[KeptTensor] | None = None) -> None:
        """These of its lost tensors, or else all that was lost of it."""
        for part in self.lost(name):
            gone = {
                x.id for x in (part.tensors if removed is None else among(part.tensors, removed))
            }
            left = [x for x in part.tensors if x.id not in gone]
            del part.tensors[:]
            part.tensors.extend(left)
            if removed is None:
                part.ClearField("run")
        self._prune(name)

    def _latest(self, name: str) -> int:
        leases = [each.lease for each in self._leases.by_name.get(name, {}).values()]
        seen = [each.generation for each in leases] + [x.generation for x in self.reported(name)]
        return max([self._begun.get(name, 0), *seen])

    def _prune(self, name: str) -> None:
        parts = self._parts.get(name, {})
        for worker, part in list(parts.items()):
            is_empty = not (part.tensors or part.run.id)
            if not part.generation or (is_empty and self._membership.has_lost(worker)):
                del parts[worker]
        if not parts:
            self._parts.pop(name, None)
