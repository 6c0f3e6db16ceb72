"""Tensors that are spread over a group of devices. Workers see only their ordinary pieces.

`issue.py` is the way in from dispatch, and `rules/` has the ops that need more than their labels.
"""

from afield._spread.conversions import (
    become,
    from_pieces,
    pieces_of,
    shares_memory,
    spread,
    to_device,
    to_group,
)
from afield._spread.issue import issue

__all__ = [
    "become",
    "from_pieces",
    "issue",
    "pieces_of",
    "shares_memory",
    "spread",
    "to_device",
    "to_group",
]
