"""NumPy's functions with NumPy's signatures, built on the ones below, and NumPy's protocols."""

from typing import Any

import numpy as np

from afield._numpy import classes, grids, table
from afield._numpy.protocols import array_function, array_ufunc

__all__ = ["array_function", "array_ufunc", "publish"]


def publish(names: dict[str, Any]) -> None:
    """Gives `afield` every name of NumPy's that it has no other use for."""
    table.publish(names, "")
    others = {name: vars(np)[name] for name in np.__all__ if name in vars(np) and name[0] != "_"}
    others |= classes.classes(names["__name__"], lambda: True) | grids.grids(lambda: True)
    for name, value in others.items():
        if not isinstance(value, type(np)):
            names.setdefault(name, value)
