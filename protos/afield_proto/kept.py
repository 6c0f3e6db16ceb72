"""Orders what the holders of a name have done, one after another."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from afield_proto.v1.stream_pb2 import KeptTensor, Spec

# A worker reports all of them in one message.
_REMEMBERED_NAMES = 4096
# The source in a SETTLE that fails a piece of a torn tensor.
TORN = -1


class Generations(dict[str, int]):
    """The highest generation of each of the names that were noted last."""

    def note(self, name: str, generation: int) -> None:
        self[name] = max(generation, self.pop(name, 0))
        if len(self) > _REMEMBERED_NAMES:
            del self[next(iter(self))]


def latest(entries: Iterable[KeptTensor]) -> dict[str, KeptTensor]:
    """By key, an entry of its value. A client that was replacing one may have left both.

    The later counts, unless it lacks pieces and the earlier does not.
    """
    ordered = sorted(entries, key=_order)
    present = Counter(value for value, _ in {(_value(x), x.piece.index) for x in ordered})
    complete = [x for x in ordered if present[_value(x)] >= x.piece.count]
    return {x.key: x for x in ordered + complete}


def values(entries: Iterable[KeptTensor]) -> dict[str, list[KeptTensor]]:
    """By key, the one entry of its value, or those of its pieces in their order."""
    entries = list(entries)
    chosen = latest(entries)
    found: dict[str, dict[int, KeptTensor]] = {key: {} for key in chosen}
    for entry in sorted(entries, key=lambda x: x.piece.index):
        if _order(entry) == _order(chosen[entry.key]):
            found[entry.key][entry.piece.index] = entry
    return {key: list(pieces.values()) for key, pieces in found.items()}


def spec_of(entry: KeptTensor) -> Spec:
    """That of the whole tensor."""
    return entry.piece.whole if entry.piece.count else entry.spec


def loss_of(value: Sequence[KeptTensor]) -> str:
    """Why some of it is gone, if any is."""
    if len(value) < value[0].piece.count:
        return "its client ended while it changed this key, or a worker was lost"
    return next((entry.loss for entry in value if entry.loss), "")


def torn(kept: Iterable[Sequence[KeptTensor]]) -> set[int]:
    """The memories of which a write has reached only some workers. It needs their client gone."""
    counts = defaultdict[int, set[int]](set)
    for value in kept:
        for entry in value if value[0].piece.count and not loss_of(value) else ():
            counts[entry.piece.memory].add(entry.piece.writes)
    return {memory for memory, seen in counts.items() if len(seen) > 1 or max(seen) % 2}


def among(entries: Iterable[KeptTensor], removed: Iterable[KeptTensor]) -> list[KeptTensor]:
    """The entries that are removed, or that one which is removed was to replace on their worker."""
    until = {place_of(x): _order(x) for x in sorted(removed, key=_order)}
    return [x for x in entries if _order(x) <= until.get(place_of(x), (0, 0))]


def place_of(entry: KeptTensor) -> tuple[int, str, int]:
    """An entry replaces the one that is in its place."""
    return entry.worker, entry.key, entry.slot


def removal_of(entry: KeptTensor) -> KeptTensor:
    return KeptTensor(key=entry.key, slot=entry.slot)


def _value(entry: KeptTensor) -> tuple[str, int, int]:
    return entry.key, *_order(entry)


def _order(entry: KeptTensor) -> tuple[int, int]:
    return entry.generation, entry.sequence
