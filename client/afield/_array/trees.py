"""Flattens nested lists, tuples and dicts into their leaves, with optree."""

import functools
from types import ModuleType
from typing import Any


@functools.cache
def _optree() -> ModuleType:
    """Imported on first use, which spares a client that does not train 20 ms of its start."""
    import optree

    return optree


def is_leaf(tree: Any) -> bool:
    return _optree().tree_is_leaf(tree)  # type: ignore[no-any-return]


def flatten_in_order(tree: Any) -> tuple[list[Any], Any, list[Any]]:
    """Also the keys of each dict as they were inserted, which the nesting's equality ignores."""
    orders: list[Any] = []

    def note(node: Any) -> bool:
        # `isinstance` would ask each tensor for its `__class__`, which is slow.
        if issubclass(type(node), dict):
            orders.append(tuple(node))
        return False

    leaves, nesting = _optree().tree_flatten(tree, note)
    return leaves, nesting, orders


def flatten(tree: Any, *, keeps_none: bool = False) -> tuple[list[Any], Any]:
    """The leaves, and optree's description of the nesting. None is by default no leaf."""
    return _optree().tree_flatten(tree, none_is_leaf=keeps_none)  # type: ignore[no-any-return]
