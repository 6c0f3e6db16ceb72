"""The inspection API: what the namespace can do, and its devices and dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from afield._array.tensor import API_VERSIONS
from afield._dispatch import placement
from afield._runtime import open_contexts
from afield._runtime.device import Device
from afield_core.dtypes import BY_NAME, DType

__array_api_version__ = API_VERSIONS[-1]
_MAX_DIMENSIONS = 64


class Info:
    """The object that `__array_namespace_info__` gives, with the standard's inspection methods."""

    def capabilities(self) -> dict[str, Any]:
        """Which optional parts of the standard are there."""
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": _MAX_DIMENSIONS,
        }

    def default_device(self) -> Device:
        """Where a new tensor goes if no device is named."""
        return placement.for_new_tensor(None)

    def devices(self) -> tuple[Device, ...]:
        """The devices of the default context, and a group if that is the default device."""
        devices = open_contexts.default_context().devices
        return tuple(dict.fromkeys([*devices, self.default_device()]))

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        """The dtype that each kind of Python number becomes, and that of indices."""
        return {
            "real floating": BY_NAME["float64"],
            "complex floating": BY_NAME["complex128"],
            "integral": BY_NAME["int64"],
            "indexing": BY_NAME["int64"],
        }

    def dtypes(
        self, *, device: Device | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes by name, all or of a `kind`. float16 works, but is not of them."""
        return {
            name: dtype
            for name, dtype in BY_NAME.items()
            if name != "float16" and (kind is None or np.isdtype(dtype, kind))
        }


def __array_namespace_info__() -> Info:
    """The object that answers questions about this namespace."""
    return Info()
