"""The sizes and intervals that both ends of a stream agree on."""

from collections.abc import Sized

from afield_core.errors import ProtocolError, ResourceExhaustedError

MiB = 2**20

# The body of a frame on a fast line. A larger one is cut into parts, and so is any on a slow line.
FRAME_BYTES = MiB
# What the parts of one body add up to.
BODY_BYTES = 64 * MiB
# An array up to this size travels inside an envelope.
INLINE_BYTES = MiB // 4
# What a stream keeps until it is acknowledged.
UNACKNOWLEDGED_BYTES = 24 * MiB
# A connection that has brought no byte for so long is pinged, and is ended as long after that.
PING_INTERVAL_S = 3.0
# While data moves on a stream, its ends tell each other, and the coordinator, this often.
BEAT_S = 0.5

# From this size a shared segment becomes the array's storage, where a smaller one is copied out.
ADOPTED_BYTES = 16 * MiB
# Beyond this many, a worker sends a client its arrays in chunks. So a client adopts only half.
LENT_TO_CLIENT = 8

# In the queued work of a stream, a byte of instructions counts as this many bytes of arrays.
BATCH_BYTE_WEIGHT = 32
# Each batch counts as so many more bytes of instructions.
BATCH_OVERHEAD_BYTES = 32
# The tensors inside a traced function count from here. A client's own ids never get this far.
FIRST_LOCAL_ID = 2**62
# Nor this far. The ids of kept tensors are drawn from between the two.
FIRST_KEPT_ID = 2**61
KEPT_TENSORS = 10_000
# On one worker, where each piece has an entry, and so have those that are being replaced.
KEPT_ENTRIES = 3 * KEPT_TENSORS
KEPT_ENTRY_BYTES = 16 * 2**10
# Of a context, and of a key in `ctx.kept`.
NAME_LENGTH = 100
NAME_RULE = f"text of 1 to {NAME_LENGTH} printable characters, with no space at either end"
CONTEXT_NAME_RULE = f"{NAME_RULE}, and no dash at its start"
# What taking a name may add to a call: for a restart to settle, and a silent worker to be given up.
TAKING_A_NAME_S = 45.0
# The sources of a script and its modules, for `afield run`.
SCRIPT_BYTES = 10 * MiB

OPERANDS = 2**19
RANK = 64
ATTRIBUTE_DEPTH = 8
ATTRIBUTE_BYTES = MiB
INTEGER_BYTES = 256
# For one context on one worker: the workers that it has exchanged arrays with or heard of as lost,
PEERS = 2**14
# and each of its live managers, abandoned tensors and transfers that were given up.
TABLE_ENTRIES = 2**18


def require_room(table: Sized, most: int, what: str) -> None:
    if len(table) >= most:
        raise ProtocolError(f"a context has at most {most} {what} on a worker")


def is_name(text: object) -> bool:
    if not (isinstance(text, str) and 0 < len(text) <= NAME_LENGTH):
        return False
    return text.isprintable() and text == text.strip()


def is_context_name(text: object) -> bool:
    """A command must not take it for a flag."""
    return is_name(text) and not str(text).startswith("-")


def require_rank(rank: int, most: int) -> None:
    if rank > most:
        raise ResourceExhaustedError(
            f"a tensor has at most {most} axes here (--max-rank), not {rank}"
        )
