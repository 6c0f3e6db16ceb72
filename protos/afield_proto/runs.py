"""What `afield run`, the worker and the script's own client agree on."""

import json
import os
from collections.abc import Iterable
from typing import NamedTuple

from afield_proto.v1.cluster_pb2 import NamedContext, Run

# It is set for the script's process, and so for all that this starts.
VARIABLE = "_AFIELD_RUN"
# A run that is not detached is cancelled when whoever started it has been silent for so long.
OWNER_SILENCE_S = 30.0
# An answer with less output than this has all that there is so far.
OUTPUT_BYTES = 2**20


def latest(parts: Iterable[NamedContext]) -> Run | None:
    """The last run under a name. An earlier one may still be on record on another worker."""
    return max((x.run for x in parts if x.run.id), key=lambda run: run.generation, default=None)


class Membership(NamedTuple):
    """The run that a process belongs to."""

    run: int
    name: str
    # The cluster's, as the user has written it.
    address: str
    worker_pid: int

    @classmethod
    def own(cls) -> "Membership | None":
        text = os.environ.get(VARIABLE)
        return cls(*json.loads(text)) if text else None

    @property
    def is_script(self) -> bool:
        """False in a process that the script has started, which does not hold the name."""
        return os.getppid() == self.worker_pid

    def encode(self) -> str:
        return json.dumps(self)
