"""The formats of `data.py`: how each is saved, and how its library alone reads it."""

import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import zarr
import zarr.buffer.cpu

COLUMNS, NAME = 16, "x"
ROW_BYTES = 8 * COLUMNS
ZARR_CHUNK_ROWS, HDF5_CHUNK_ROWS = 8 * 2**20 // ROW_BYTES, 2**20 // ROW_BYTES
# So many rows are turned in the processor's cache.
TURNED_ROWS = 4096


def measurements(rows):
    """With three decimals, so that they compress a little and a CSV holds them exactly."""
    x = np.random.default_rng(0).normal(scale=100, size=(rows, COLUMNS))
    return np.round(x, 3, out=x)


def save_safetensors(path, x):
    import safetensors.numpy

    safetensors.numpy.save_file({NAME: x}, path)


def load_safetensors(source):
    import safetensors.numpy

    load = safetensors.numpy.load if isinstance(source, bytes) else safetensors.numpy.load_file
    return load(source)[NAME]


def load_npz(source):
    with np.load(source) as archive:
        return archive[NAME]


def save_zarr(path, x, **options):
    zarr.create_array(path, data=x, chunks=(min(ZARR_CHUNK_ROWS, len(x)), COLUMNS), **options)


def load_zarr(store, version):
    return zarr.open_array(store, mode="r", zarr_format=version)[...]


def save_hdf5(path, x, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset(NAME, data=x, **options)


def save_deflated(path, x):
    """As netCDF-4 stores a compressed variable."""
    chunks = min(HDF5_CHUNK_ROWS, len(x)), COLUMNS
    save_hdf5(path, x, chunks=chunks, shuffle=True, compression="gzip", compression_opts=1)


def load_hdf5(source):
    with h5py.File(source) as file:
        return file[NAME][...]


def as_table(x):
    return pa.table({f"c{n}": column for n, column in enumerate(x.T)})


def as_array(loaded):
    if isinstance(loaded, np.ndarray):
        return loaded
    out, start = np.empty(loaded.shape), 0
    for batch in loaded.to_batches(TURNED_ROWS):
        out[start : start + len(batch)] = batch.to_tensor(row_major=True).to_numpy()
        start += len(batch)
    return out


def on_file(load):
    def read(fs, path):
        with fs.open(path) as file:
            return load(file)

    return read


def on_bytes(load, wrap=io.BytesIO):
    return lambda fs, path: load(wrap(fs.cat(path)))


def ways_on_s3(load, wrap=io.BytesIO):
    return {"open": on_file(load), "cat": on_bytes(load, wrap)}


def zarr_format(label, version, **options):
    load = partial(load_zarr, version=version)

    def on_all_objects(fs, path):
        buffer = zarr.buffer.cpu.Buffer
        objects = fs.cat(fs.find(path))
        held = {key[len(path) + 1 :]: buffer.from_bytes(data) for key, data in objects.items()}
        return load(zarr.storage.MemoryStore(held, read_only=True))

    on_s3 = {"store": lambda fs, path: load(f"s3://{path}"), "cat": on_all_objects}
    return Format(label, ".zarr", partial(save_zarr, zarr_format=version, **options), load, on_s3)


class Format(NamedTuple):
    label: str
    suffix: str
    save: Callable
    # These give an array or an Arrow table: from a path, and from s3fs and a path in it.
    load: Callable
    on_s3: dict[str, Callable]


FORMATS = {
    "npy": Format(".npy", ".npy", np.save, np.load, ways_on_s3(np.load)),
    "safetensors": Format(
        "safetensors",
        ".safetensors",
        save_safetensors,
        load_safetensors,
        # Its library takes no file object.
        {"cat": on_bytes(load_safetensors, bytes)},
    ),
    "npz": Format(
        ".npz", ".npz", lambda path, x: np.savez(path, **{NAME: x}), load_npz, ways_on_s3(load_npz)
    ),
    "zarr3": zarr_format("Zarr 3, zstd", 3),
    "zarr2": zarr_format("Zarr 2, Blosc", 2, compressors={"id": "blosc", "cname": "lz4"}),
    "hdf5": Format("HDF5, contiguous", ".h5", save_hdf5, load_hdf5, ways_on_s3(load_hdf5)),
    "deflated": Format("HDF5, deflated", ".h5", save_deflated, load_hdf5, ways_on_s3(load_hdf5)),
    "parquet": Format(
        "Parquet",
        ".parquet",
        lambda path, x: pa.parquet.write_table(as_table(x), path),
        pa.parquet.read_table,
        {
            "open": lambda fs, path: pa.parquet.read_table(path, filesystem=fs),
            "cat": on_bytes(pa.parquet.read_table, pa.BufferReader),
        },
    ),
    "csv": Format(
        "CSV",
        ".csv",
        lambda path, x: pa.csv.write_csv(as_table(x), path),
        pa.csv.read_csv,
        ways_on_s3(pa.csv.read_csv, pa.BufferReader),
    ),
}
