"""Flattens nested lists, tuples and dicts into their leaves, with optree."""

from typing import Any


def flatten_in_order(tree: Any) -> tuple[list[Any], Any, list[Any]]:
    """Also the keys of each dict as they were inserted, which the nesting's equality ignores."""
    import optree

    orders: list[Any] = []

    def note(node: Any) -> bool:
        if isinstance(node, dict):
            orders.append(tuple(node))
        return False

    return *optree.tree_flatten(tree, note), orders


def flatten(tree: Any, *, keeps_none: bool = False) -> tuple[list[Any], Any]:
    """The leaves, and optree's description of the nesting. None is by default no leaf."""
    # Imported on first use, which spares a client that does not train 20 ms of its start.
    import optree

    return optree.tree_flatten(tree, none_is_leaf=keeps_none)
