"""Unpacks values by the CF conventions, to the dtypes and the bits that xarray gives."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from afield_core.dtypes import DType
from afield_core.spec import Array

_FILLS = ("_FillValue", "missing_value")
ATTRIBUTES = (*_FILLS, "scale_factor", "add_offset", "_Unsigned", "dtype")


def unpacking(
    stored: DType, attributes: Mapping[str, Any], array: str
) -> tuple[DType, Callable[[Array], Array] | None]:
    """The dtype of the values, and what makes them of the stored ones if those differ."""
    stored = stored.newbyteorder("=")
    if stored.kind not in "iufc":
        return stored, None
    if _text(attributes.get("dtype")) == "bool":
        # netCDF has no such type.
        return np.dtype(bool), lambda values: values.astype(bool)
    fills = [x for name in _FILLS for x in _numbers(attributes, name, array) if not np.isnan(x)]
    scale, offset = (next(iter(_numbers(attributes, x, array)), None) for x in ATTRIBUTES[2:4])
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get(
        (stored.kind, _text(attributes.get("_Unsigned")))
    )
    meant = np.dtype(f"{kind}{stored.itemsize}") if kind else stored
    if kind:
        fills += [np.asarray(x).astype(stored).view(meant)[()] for x in fills]
    elif not fills and scale is None and offset is None:
        return stored, None
    dtype = _dtype_of(meant, scale, offset, has_fills=bool(fills))

    def unpack(packed: Array) -> Array:
        values = packed.astype(meant, copy=False).astype(dtype, copy=False)
        with np.errstate(all="ignore"):
            for fill in fills:
                values[values == fill] = complex(np.nan, np.nan) if dtype.kind == "c" else np.nan
            if scale is not None:
                values *= scale
            if offset is not None:
                values += offset
        return values

    return dtype, unpack


def _dtype_of(packed: DType, scale: Any, offset: Any, *, has_fills: bool) -> DType:
    is_integer, float32, float64 = packed.kind in "iu", np.dtype("f4"), np.dtype("f8")
    if packed.kind == "c":
        return packed
    if scale is None and offset is None:
        if not (is_integer and has_fills):
            return packed
        return float32 if packed.itemsize <= 2 else float64
    if offset is None:
        # An integer could hold neither a fraction nor a NaN.
        return scale.dtype if scale.dtype.kind == "f" or (is_integer and not has_fills) else float64
    is_single = scale is not None and scale.dtype == offset.dtype == float32
    return float32 if is_single and not (is_integer and packed.itemsize == 4) else float64


def _numbers(attributes: Mapping[str, Any], name: str, array: str) -> list[Any]:
    values = np.ravel(attributes.get(name, []))
    if values.dtype.kind in "iuf" + "c" * (name in _FILLS):
        return list(values)
    # A text matches no value, so it marks none as missing.
    if name not in _FILLS:
        raise ValueError(f"the {name} of {array} is {attributes[name]!r:.80}, which is no number")
    return []


def _text(attribute: Any) -> str:
    if isinstance(attribute, bytes):
        return attribute.decode(errors="replace")
    return attribute if isinstance(attribute, str) else ""
