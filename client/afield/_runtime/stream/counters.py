"""The counts of one stream's traffic."""

from dataclasses import dataclass


@dataclass
class Counters:
    """One stream's traffic so far. Bytes are those of arrays.

    The receiving thread writes `reads` and `bytes_received`, and afield-sender the rest. With one
    writer each, they need no lock.
    """

    ops: int = 0
    reads: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    bytes_copied: int = 0
    # A worker that has received this many words has every op that has been packed.
    words_through_ops: int = 0
