"""The op table: every `Op` in this package's modules, a module for each family."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from afield_core.op import Op


@functools.cache
def table() -> Mapping[str, Op]:
    found: dict[str, Op] = {}
    for family in pkgutil.iter_modules(__path__):
        for value in vars(importlib.import_module(f"{__name__}.{family.name}")).values():
            if isinstance(value, Op) and found.setdefault(value.name, value) is not value:
                raise ValueError(f"two ops are named {value.name!r}")
    return found
