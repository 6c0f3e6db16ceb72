"""The files through which a warm cluster lists its variables, and is asked to save them.

They need no call, so they work between releases whose protocols differ. Every release keeps their
names and their fields. Each name has the cluster's process ID, so what a killed one left means
nothing.
"""

import enum
import json
from pathlib import Path
from typing import Any

from afield_proto import warm


class StateFile(enum.Enum):
    """A kind of JSON file in the warm cluster's folder. Its value is part of the file's name."""

    # From the cluster, while it holds anything: {"count": 2, "lines": [some of them, in words]}.
    LISTING = "named"
    # To the cluster: {"path": where to save its variables}.
    SAVE_REQUEST = "save"
    # From the cluster: {"variables": how many it has saved}, or {"error": why it could not}.
    SAVE_REPLY = "saved"

    def path(self, pid: int) -> Path:
        return warm.folder() / f"cluster-{pid}.{self.value}.json"

    def write(self, pid: int, **fields: Any) -> None:
        draft = self.path(pid).with_suffix(".draft")
        with open(draft, "w", opener=warm.open_privately) as file:
            json.dump(fields, file)
        draft.replace(self.path(pid))

    def read(self, pid: int) -> Any:
        """Its fields, or None if there is no such file."""
        try:
            return json.loads(self.path(pid).read_bytes())
        except FileNotFoundError:
            return None


def listing(pid: int) -> str:
    """What that cluster holds, a line for each. It is empty if it holds nothing."""
    if (fields := StateFile.LISTING.read(pid)) is None:
        return ""
    lines, more = fields["lines"], fields["count"] - len(fields["lines"])
    return "\n".join(f"  {line}" for line in lines + [f"and {more} more"] * bool(more))


def refusal(problem: str) -> str | None:
    """What to say if the running warm cluster has that problem, and may not be replaced."""
    if (file := warm.open_live_record()) is None:
        return None
    with file:
        try:
            pid = int(json.load(file)["pid"])
        except (KeyError, TypeError, ValueError):
            return None
    if not (held := listing(pid)):
        return None
    return (
        f"the warm cluster {problem}. It is not replaced, since it holds:\n{held}\n"
        "To save its arrays and end it, run `afield down --save FILE`. Then af.load(FILE) gives "
        'variables by "container/name", and kept tensors by "/context/key". To discard them, run '
        "`afield down`. Resources are not saved: their factories make them again."
    )


def foreign_refusal() -> str | None:
    """For when `warm.find` has found none."""
    return refusal("was started by another environment, or by afield before an upgrade")
