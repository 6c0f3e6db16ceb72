"""Zarr 2 and 3, through the zarr library."""

import base64
import functools
import math
import struct
from typing import Any

import numcodecs.abc
import zarr
from zarr.buffer import default_buffer_prototype

from afield_core.spec import Array
from afield_service.config.data_roots import is_http, shown
from afield_service.worker.processes.conveyor import SLOT_BYTES, Box
from afield_service.worker.stateful_ops.data.formats import packing, stored
from afield_service.worker.stateful_ops.data.formats.stored import Contents, Wanted
from afield_service.worker.stateful_ops.data.formats.zarr_store import ConfinedStore
from afield_service.worker.stateful_ops.data.stores.roots import Roots

# A shard up to this size is fetched whole, and a larger one by its chunks.
_WHOLE_SHARD_BYTES = 8 * SLOT_BYTES
# Folders may be links, and so go round in a circle.
_DEEPEST_GROUP = 16


class _NoPickle(numcodecs.abc.Codec):  # type: ignore[misc]
    """Takes the place of the codec that would run a file's code, wherever a store names that."""

    codec_id = "pickle"

    def __init__(self, **_: Any) -> None:
        pass

    def decode(self, *_: Any, **__: Any) -> Any:
        raise TypeError("its chunks are pickles, and a worker unpickles nothing")

    encode = decode


numcodecs.register_codec(_NoPickle)


def _unpacking(array: Any) -> Any:
    attributes, fill = dict(array.attrs), array.attrs.get("_FillValue")
    # These are xarray's ways to store a fill value. To other programs Zarr's own is just a value.
    if array.metadata.zarr_format == 2:
        if "_ARRAY_DIMENSIONS" in attributes and array.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
    elif array.dtype.kind == "f" and isinstance(fill, str):
        attributes["_FillValue"] = _decoded(fill)
    elif array.dtype.kind == "c" and isinstance(fill, list):
        attributes["_FillValue"] = complex(*map(_decoded, fill))
    return (
        packing.unpacking(array.dtype, attributes, array.name)
        if array.dtype.kind in "iufc"
        else (array.dtype, None)
    )


def _decoded(text: str) -> float:
    return float(struct.unpack("<d", base64.b64decode(text))[0] if text.endswith("=") else text)


class _Array(stored.Chunked):
    """A Zarr array."""

    def __init__(self, array: Any, store: ConfinedStore, label: str) -> None:
        key = f"{array.path}/{'zarr.json' if array.metadata.zarr_format == 3 else '.zarray'}"
        self.label, self.version = label, store.versions[key := key.lstrip("/")]
        self.has_changed = functools.partial(store.has_changed, key)
        self._array, self.shape = array, array.shape
        self.stored_dtype = stored.holdable(array.dtype, label)
        self.dtype, self.unpack = _unpacking(array)
        shard_bytes = math.prod(array.shards or ()) * self.stored_dtype.itemsize
        self.chunks = (shard_bytes <= _WHOLE_SHARD_BYTES and array.shards) or array.chunks

    def read(self, box: Box, out: Array) -> None:
        buffer = default_buffer_prototype().nd_buffer.from_numpy_array(out)
        self._array.get_basic_selection(box, out=buffer)


def _node(store: ConfinedStore, path: str, *, is_listed: bool = True) -> Any:
    """An array, a group or None. Consolidated metadata may be out of date, so it comes last."""
    try:
        # `zarr.open` would take an array's damaged metadata for none.
        return zarr.open_array(store, path=path, mode="r")
    except (zarr.errors.NodeTypeValidationError, FileNotFoundError):
        pass
    try:
        return zarr.open_group(
            store, path=path, mode="r", use_consolidated=False if is_listed else None
        )
    except zarr.errors.GroupNotFoundError:
        return None


def _arrays(store: ConfinedStore, location: str) -> dict[Any, Any]:
    # A web server may have no lists of its folders.
    top = _node(store, "", is_listed=not is_http(location))
    if top is None:
        raise FileNotFoundError(f"there is no Zarr array or group at {shown(location)}")
    if isinstance(top, zarr.Array):
        return {None: top}
    members = top.members(max_depth=_DEEPEST_GROUP)
    return {name: node for name, node in sorted(members) if isinstance(node, zarr.Array)}


def describe(location: str, roots: Roots) -> Contents:
    arrays = _arrays(ConfinedStore(location, roots), location)
    return {name: (array.shape, _unpacking(array)[0]) for name, array in arrays.items()}


def find(location: str, roots: Roots, wanted: Wanted) -> stored.Stored:
    store, label, name = ConfinedStore(location, roots), shown(location), wanted.name
    if name is not None and ".." in name.split("/"):
        raise PermissionError(f"the name {name!r:.200} leads out of {label}")
    if name is None or not isinstance(array := _node(store, name), zarr.Array):
        arrays = _arrays(store, location)
        if None in arrays and name is not None:
            raise ValueError(f"{label} is one unnamed Zarr array. Leave out `name`.")
        if name is not None:
            raise stored.no_such("array", name, arrays, label)
        array = arrays[None] if None in arrays else _node(store, stored.only_name(arrays, label))
    return _Array(array, store, label)
