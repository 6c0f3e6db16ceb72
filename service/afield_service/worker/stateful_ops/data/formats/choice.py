"""Tells a file's format by its content, and hands it to that format's module."""

import contextlib
import importlib
import itertools
import posixpath
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from afield_core import safetensors
from afield_service.config.data_roots import is_url, shown
from afield_service.worker.stateful_ops.data.formats.stored import Contents, Stored, Wanted
from afield_service.worker.stateful_ops.data.stores.file import File
from afield_service.worker.stateful_ops.data.stores.roots import Roots


class _Format(NamedTuple):
    """A format's marks, and the module whose `describe` and `find` read it."""

    name: str
    magic: tuple[bytes, ...]
    suffixes: str
    module: str
    # What follows the names of those functions, where a module has several formats.
    tag: str = ""


_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_HDF5 = _Format("HDF5", (_HDF5_MAGIC,), "h5 hdf5 he5 nc nc4", "hdf5")
_SAFETENSORS = _Format("safetensors", (), "safetensors", "raw", "_safetensors")
_CSV = _Format(
    "CSV",
    (b"\x1f\x8b", *(b"BZh%d1AY" % n for n in range(10)), b"\xfd7zXZ", b"\xff\xfe", b"\xfe\xff"),
    "",
    "csv_table",
)
_ZARR = _Format("Zarr", (), "", "zarr_arrays")
_FORMATS = (
    _Format(".npy", (b"\x93NUMPY",), "npy", "raw", "_npy"),
    _Format(".npz", (b"PK\x03\x04", b"PK\x05\x06"), "npz", "raw", "_npz"),
    _Format("Parquet", (b"PAR1\x15", b"PAR1\x26", b"PAR1\0"), "parquet parq pq", "parquet"),
    _HDF5,
    _SAFETENSORS,
)
_OTHERS = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "netCDF-3 (`nccopy -k nc4` makes it netCDF-4)",
    (b"\x0e\x03\x13\x01",): "HDF4",
    (b"ARROW1\0", b"FEA1\0"): "an Arrow or Feather file",
    (b"\xd0\xcf\x11\xe0",): "an old Excel workbook",
    (b"PARE\x15",): "an encrypted Parquet file",
    (b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"): "a web page, or XML",
}
_OPENING_BYTES = 4096


def find(location: str, roots: Roots, wanted: Wanted) -> Stored:
    found: Stored = _call("find", location, roots, wanted)
    if wanted.columns is not None and not found.is_table:
        raise ValueError(
            f"{found.label} is no table. Leave out `columns`, and pick an array with `name`."
        )
    return found


def describe(location: str, roots: Roots) -> Contents:
    return _call("describe", location, roots)  # type: ignore[no-any-return]


def _call(function: str, location: str, roots: Roots, *more: Any) -> Any:
    def call(kind: _Format, source: File | str) -> Any:
        with blaming(shown(location), kind.name):
            return getattr(_module_of(kind, location), function + kind.tag)(source, roots, *more)

    # From afar a folder looks like a missing file, or like a page that lists it.
    if not (is_url(location) and ".zarr/" in location.lower() + "/"):
        try:
            file = roots.open(location)
        except (IsADirectoryError, FileNotFoundError) as error:
            if not _may_be_zarr(location, roots, error):
                raise
        else:
            return call(_format_of(file), file)
    return call(_ZARR, location)


def _may_be_zarr(location: str, roots: Roots, error: OSError) -> bool:
    has_suffix = "." in posixpath.basename(location.rstrip("/"))
    if isinstance(error, FileNotFoundError) and (has_suffix or not is_url(location)):
        return False
    for name in ("zarr.json", ".zarray", ".zgroup"):
        with contextlib.suppress(FileNotFoundError):
            return bool(roots.open(f"{location.rstrip('/')}/{name}"))
    return False


def _format_of(file: File) -> _Format:
    opening = file.read(0, _OPENING_BYTES)
    suffix = posixpath.splitext(file.location)[1][1:].lower()
    if not opening:
        raise ValueError(f"{file.label} is empty. Save or download it again.")
    for kind in _FORMATS:
        if opening.startswith(kind.magic):
            return kind
    if len(opening) > 8 and safetensors.is_opening(opening):
        return _SAFETENSORS
    other = next((what for magic, what in _OTHERS.items() if opening.startswith(magic)), None)
    other = other or safetensors.other_format(opening)
    promised = next((kind for kind in _FORMATS if suffix in kind.suffixes.split()), None)
    is_text = b"\0" not in opening or opening.startswith(_CSV.magic)
    if not other and is_text and not promised:
        return _CSV
    # MATLAB and others put a block of their own first.
    starts = itertools.takewhile(lambda start: start < file.size, (512 << n for n in range(16)))
    if not other and any(file.read(start, 8) == _HDF5_MAGIC for start in starts):
        return _HDF5
    if promised:
        raise ValueError(
            f"{file.label} is not the {promised.name} file that its name says: it is "
            f"{other or 'damaged, or in some other format'}."
        )
    raise ValueError(
        f"{file.label} is {other or 'in some other format'}. A worker reads .npy, .npz, "
        "safetensors, Zarr, HDF5, netCDF-4, Parquet and CSV."
    )


def _module_of(kind: _Format, location: str) -> Any:
    # The libraries' warnings would reach only the worker's log.
    warnings.simplefilter("ignore")
    with needing_extra(f"read {shown(location)}, which is {kind.name}"):
        return importlib.import_module(f"{__package__}.{kind.module}")


@contextlib.contextmanager
def needing_extra(purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"the worker needs {error.name or error} to {purpose}. "
            "Run `pip install 'afield[data]'` where the worker runs."
        ) from None


@contextlib.contextmanager
def blaming(label: str, kind: str = "") -> Iterator[None]:
    """Give a library's error the file's name, and a class that a client knows."""
    try:
        yield
    except Exception as error:
        if label in str(error) and type(error).__module__ == "builtins":
            raise
        text = f"{error!s:.500}" or type(error).__name__
        for plain in (
            PermissionError,
            FileNotFoundError,
            ConnectionError,
            MemoryError,
            NotImplementedError,
        ):
            if isinstance(error, plain):
                raise plain(f"cannot read {label}: {text}") from None
        what = f" as {kind}" if kind else ""
        raise ValueError(f"cannot read {label}{what}: {text}. It may be damaged.") from None
