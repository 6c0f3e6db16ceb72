"""The op table: every `Op` in this package's modules, a module for each family."""

import functools
import importlib
import logging
import pkgutil
from collections.abc import Mapping

from afield_core import variables
from afield_core.op import Op


@functools.cache
def table() -> Mapping[str, Op]:
    found: dict[str, Op] = {}
    for family in pkgutil.iter_modules(__path__):
        for value in vars(importlib.import_module(f"{__name__}.{family.name}")).values():
            if isinstance(value, Op) and found.setdefault(value.name, value) is not value:
                raise ValueError(f"two ops are named {value.name!r}")
    return found


def find_built_in(name: str) -> Op | None:
    return table().get(name) or variables.BY_OP_NAME.get(name)


def find(name: str) -> Op | None:
    """An op of the table, on variables, or of an installed plugin."""
    return find_built_in(name) or _plugins().get(name)


@functools.cache
def _plugins() -> Mapping[str, Op]:
    # The search reads every installed package's metadata, so it waits until it is needed.
    from importlib.metadata import entry_points

    found: dict[str, Op] = {}
    for entry in entry_points(group="afield.ops"):
        try:
            loaded = entry.load()
            found |= {op.name: op for op in ([loaded] if isinstance(loaded, Op) else loaded)}
        except Exception:
            logging.getLogger("afield").exception("the plugin %r cannot be loaded", entry.name)
    return found
