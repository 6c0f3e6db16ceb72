"""Decides which worker holds each named variable and resource in a container.

The table is not stored. Each worker knows what it holds, and keeps a copy of the whole table, so
that a restarted coordinator also learns of what was lost.
"""

from collections.abc import Callable, Iterable, Iterator

from afield_core.errors import ResourceExhaustedError, WorkerLostError
from afield_core.units import format_size
from afield_proto.v1.cluster_pb2 import Holding, NameReply, NameRequest
from afield_service.coordinator.membership import Membership
from afield_service.coordinator.name_listing import explain_absence

_REMEMBERED_ENDINGS = 10_000
# What a holding takes in a message beside its own fields.
_FRAMING_BYTES = 8


def _key(holding: Holding) -> tuple[bool, str, str]:
    return holding.is_resource, holding.container, holding.name


class NameTable:
    """The table from each name in a container to the worker that holds it.

    It does no I/O. Only the coordinator's event loop uses it, so it has no lock.
    """

    def __init__(
        self,
        membership: Membership,
        most_bytes: int,
        on_change: Callable[[Holding], None],
        may_lack_names: Callable[[], bool],
    ) -> None:
        """`on_change` gets each new holding, and with no worker each one that has ended."""
        self._membership, self._most_bytes, self._on_change = membership, most_bytes, on_change
        self._may_lack_names = may_lack_names
        # By instance, oldest first.
        self._holdings: dict[int, Holding] = {}
        # A variable has one instance, and a resource up to one on each worker.
        self._instances: dict[tuple[bool, str, str], list[int]] = {}
        # Known only from another worker's copy of the table, which may be out of date.
        self._second_hand: set[int] = set()
        self._ended: dict[int, None] = {}
        self._bytes = 0
        self._pruned_at = membership.revision
        # Whether it may take on a name now. It raises if it never will.
        self.may_grow: Callable[[], bool] = lambda: True

    def __iter__(self) -> Iterator[Holding]:
        return iter(self._holdings.values())

    def __len__(self) -> int:
        return len(self._holdings)

    def loss_of(self, holding: Holding) -> str:
        """Why its worker is gone, if it is."""
        membership = self._membership
        is_lost = membership.has_lost(holding.worker)
        return membership.loss_of(holding.worker) if is_lost else ""

    def answer(self, request: NameRequest) -> NameReply:
        asked, action = request.holding, request.action
        if action == NameRequest.RELEASE:
            self._end(asked.instance)
            return NameReply()
        if action == NameRequest.EXPLAIN:
            return NameReply(absence="" if self._under(asked) else explain_absence(asked, self))
        self._membership.find(asked.worker)
        self.prune()
        found = self._under(asked)
        if action == NameRequest.CLAIM_BESIDE:
            found = [each for each in found if each.worker == asked.worker]
        elif not found and self._may_lack_names():
            # A worker that has yet to register again may hold it.
            return NameReply(not_yet=True)
        if found:
            return self._answer_about(found[0], request)
        if action not in (NameRequest.CLAIM, NameRequest.CLAIM_BESIDE):
            return NameReply()
        if self._bytes + asked.ByteSize() > self._most_bytes:
            raise ResourceExhaustedError(
                f"the names in the cluster's containers take {format_size(self._bytes)}, which is "
                "half of --max-message-size. Delete some variables, or raise that limit."
            )
        if not self.may_grow():
            return NameReply(not_yet=True)
        self._add(asked)
        return NameReply(holder=asked)

    def register(self, worker: int, held: Iterable[Holding], heard: Iterable[Holding]) -> list[int]:
        """Merge in a worker's own names and its copy of the rest. Gives instances to drop."""
        own = {holding.instance: holding for holding in held}
        for instance in self._second_hand - own.keys():
            if self._holdings[instance].worker == worker:
                self._end(instance)
        if not self._membership.is_complete:
            for holding in heard:
                self._take_second_hand(holding)
        return [instance for instance, each in own.items() if not self._take_own(each, worker)]

    def prune(self) -> None:
        """A resource goes with its worker, since its factory can make it again."""
        if self._pruned_at != self._membership.revision:
            self._pruned_at = self._membership.revision
            for holding in [each for each in self if each.is_resource and self.loss_of(each)]:
                self._remove(holding.instance)

    def _answer_about(self, holder: Holding, request: NameRequest) -> NameReply:
        is_discard = request.action == NameRequest.DISCARD
        if is_discard and request.holding.instance not in (0, holder.instance):
            return NameReply()
        if holder.worker in self._membership:
            return NameReply(holder=holder)
        if not (loss := self.loss_of(holder)):
            return NameReply(not_yet=True)
        if is_discard:
            self._end(holder.instance)
            return NameReply()
        raise WorkerLostError(
            f"the variable {holder.name!r:.200} in container {holder.container!r:.200} was on "
            f"worker {holder.worker_name}, which is lost: {loss}. To start afresh, call "
            f"af.Variable.discard({holder.name!r:.200}, {holder.container!r:.200}) and create it "
            "again."
        )

    def _take_second_hand(self, holding: Holding) -> None:
        instance = holding.instance
        is_known = instance in self._holdings or instance in self._ended
        if not (is_known or holding.worker in self._membership or self._rivals(holding)):
            self._second_hand.add(instance)
            self._add(holding)

    def _take_own(self, holding: Holding, worker: int) -> bool:
        """A worker that was given up has a new incarnation, and still has its variables."""
        holding.worker, rivals = worker, self._rivals(holding)
        if holding.instance in self._ended or any(
            rival.worker != worker and rival.worker in self._membership for rival in rivals
        ):
            return False
        for rival in rivals:
            self._remove(rival.instance)
        self._second_hand.discard(holding.instance)
        if self._holdings.get(holding.instance) != holding:
            self._add(holding)
        return True

    def _under(self, name: Holding) -> list[Holding]:
        return [self._holdings[instance] for instance in self._instances.get(_key(name), ())]

    def _rivals(self, holding: Holding) -> list[Holding]:
        """The other instances that cannot exist beside it."""
        return [
            other
            for other in self._under(holding)
            if other.instance != holding.instance
            and (other.worker == holding.worker or not holding.is_resource)
        ]

    def _add(self, holding: Holding) -> None:
        if holding.instance not in self._holdings:
            self._instances.setdefault(_key(holding), []).append(holding.instance)
            self._bytes += holding.ByteSize() + _FRAMING_BYTES
        self._holdings[holding.instance] = holding
        self._on_change(holding)

    def _remove(self, instance: int) -> None:
        self._second_hand.discard(instance)
        if holding := self._holdings.pop(instance, None):
            key = _key(holding)
            self._instances[key].remove(instance)
            if not self._instances[key]:
                del self._instances[key]
            self._bytes -= holding.ByteSize() + _FRAMING_BYTES
            self._on_change(Holding(instance=instance))

    def _end(self, instance: int) -> None:
        """For good: no worker's report brings it back."""
        self._ended[instance] = None
        if len(self._ended) > _REMEMBERED_ENDINGS:
            del self._ended[next(iter(self._ended))]
        self._remove(instance)
