"""Saves an array in each format that `af.read` takes, through that format's own library."""

import functools

import h5py
import netCDF4
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import safetensors.numpy
import zarr


def chunks_of(x):
    return tuple(max(1, length // (7 if axis == 0 else 2)) for axis, length in enumerate(x.shape))


def table_of(x):
    return pa.table({f"c{place}": column for place, column in enumerate(x.T)})


def _hdf5(path, x, is_chunked=False, **options):
    with h5py.File(path, "w", **options) as file:
        packed = (
            {"chunks": chunks_of(x), "compression": 1} if is_chunked and x.ndim and x.size else {}
        )
        file.create_dataset("x", data=x, **packed)


def _netcdf(path, x):
    with netCDF4.Dataset(path, "w") as file:
        axes = [file.createDimension(f"d{n}", length or None) for n, length in enumerate(x.shape)]
        file.createVariable("x", x.dtype, axes, zlib=True, complevel=1, chunksizes=chunks_of(x))[
            ...
        ] = x


def _zarr(path, x, has_shards=False, **options):
    shards = tuple(2 * length for length in chunks_of(x)) if has_shards and x.ndim else None
    zarr.create_array(path, data=x, chunks=chunks_of(x), shards=shards, **options)


def _csv(path, x):
    with pa.output_stream(path) as file:
        pyarrow.csv.write_csv(table_of(x), file)


ARRAYS = {
    "a.npy": np.save,
    "a.safetensors": lambda path, x: safetensors.numpy.save_file({"x": x}, path),
    "a.npz": np.savez,
    "packed.npz": np.savez_compressed,
    "a.h5": _hdf5,
    "chunked.h5": functools.partial(_hdf5, is_chunked=True),
    "a.mat": functools.partial(_hdf5, userblock_size=512),
    "a.nc": _netcdf,
    "a.zarr": _zarr,
    "two.zarr": functools.partial(_zarr, zarr_format=2, order="F"),
    "shards.zarr": functools.partial(_zarr, has_shards=True),
}
TABLES = {
    "a.parquet": lambda path, x: pyarrow.parquet.write_table(table_of(x), path, chunks_of(x)[0]),
    "a.csv": _csv,
    "a.csv.gz": _csv,
}
FORMATS = ARRAYS | TABLES


def saved(folder, name, x):
    """`name` may have more before one of `FORMATS`."""
    kind = max((each for each in FORMATS if name.endswith(each)), key=len)
    FORMATS[kind](str(folder / name), x)
    return folder / name


def random(*shape):
    return np.random.default_rng(len(shape)).random(shape)


def assert_same(tensor, expected):
    np.testing.assert_array_equal(np.asarray(tensor), expected, strict=True)
