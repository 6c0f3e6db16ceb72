"""Says which shared variables exist, for a client that has asked for one that does not."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from afield_proto.v1.cluster_pb2 import Holding

# In characters: a whole list, the names of one container among several, and one name.
_LIST_LENGTH = 1000
_SAMPLE_LENGTH = 60
_NAME_LENGTH = 200


def explain_absence(wanted: Holding, holdings: Iterable[Holding]) -> str:
    """Lists the variables in its container, or else the containers that have any."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for holding in holdings:
        if not holding.is_resource:
            names[holding.container].append(holding.name)

    def with_sample(container: str) -> str:
        return f"{_quoted(container)} ({_listed(names[container], _quoted, _SAMPLE_LENGTH)})"

    absent = f"there is no variable {_quoted(wanted.name)} in container {_quoted(wanted.container)}"
    if wanted.container in names:
        return f"{absent}. It has {_listed(names[wanted.container], _quoted, _LIST_LENGTH)}."
    if names:
        containers = _listed(list(names), with_sample, _LIST_LENGTH)
        return f"{absent}, which has none. The containers with variables are {containers}."
    return f"{absent}. The cluster has no shared variables."


def _quoted(name: str) -> str:
    text = repr(name)
    return text if len(text) <= _NAME_LENGTH else f"{text[:_NAME_LENGTH]}..."


def _listed(names: list[str], show: Callable[[str], str], room: int) -> str:
    """In order, as many as there is room for, and at least one."""
    shown: list[str] = []
    for text in map(show, sorted(names)):
        room -= len(text) + len(", ")
        if shown and room < 0:
            return f"{', '.join(shown)} and {len(names) - len(shown)} more"
        shown.append(text)
    return ", ".join(shown)
