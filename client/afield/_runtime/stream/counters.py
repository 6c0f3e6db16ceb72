"""The counts of one stream's traffic."""

from dataclasses import dataclass


@dataclass
class Counters:
    """One stream's traffic so far. Bytes are those of arrays.

    The user's threads add to `reads`, each in one step that no thread can come between. The
    receiving thread writes `bytes_received`, and afield-sender the rest. So they need no lock.
    """

    ops: int = 0
    # The waits for an answer. One for several workers at once counts on one of their streams.
    reads: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    bytes_copied: int = 0
    # A worker that has received this many words has every op that has been packed.
    words_through_ops: int = 0
