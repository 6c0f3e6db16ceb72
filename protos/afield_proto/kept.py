"""Orders what the holders of a name have done, one after another."""

from collections.abc import Iterable

from afield_proto.v1.stream_pb2 import KeptTensor

# A worker reports all of them in one message.
_REMEMBERED_NAMES = 4096


class Generations(dict[str, int]):
    """The highest generation of each of the names that were noted last."""

    def note(self, name: str, generation: int) -> None:
        self[name] = max(generation, self.pop(name, 0))
        if len(self) > _REMEMBERED_NAMES:
            del self[next(iter(self))]


def latest(entries: Iterable[KeptTensor]) -> dict[str, KeptTensor]:
    """By key. A client that was moving a key to another worker may have left it on both."""
    return {x.key: x for x in sorted(entries, key=_order)}


def among(entries: Iterable[KeptTensor], removed: Iterable[KeptTensor]) -> list[KeptTensor]:
    """The entries that are removed, or that one which is removed was to replace on their worker."""
    until = {(x.worker, x.key): _order(x) for x in sorted(removed, key=_order)}
    return [x for x in entries if _order(x) <= until.get((x.worker, x.key), (0, 0))]


def _order(entry: KeptTensor) -> tuple[int, int]:
    return entry.generation, entry.sequence
