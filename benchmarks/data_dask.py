"""Dask's side of `data.py`: the sum of each column of a Zarr store, or of Parquet files."""

import statistics

import dask.array as da
import dask.dataframe as dd
import numpy as np

import spread_dask
from data_formats import COLUMNS, ZARR_CHUNK_ROWS

# The fastest way counts.
WAYS = {
    "zarr3": {
        "from_zarr": lambda url: da.from_zarr(url).sum(axis=0),
        "from_zarr, 4 chunks a task": lambda url: da.from_zarr(
            url, chunks=(4 * ZARR_CHUNK_ROWS, COLUMNS)
        ).sum(axis=0),
    },
    "parquet": {
        "read_parquet": lambda url: dd.read_parquet(url).sum(skipna=False),
        "to_dask_array": lambda url: dd.read_parquet(url).to_dask_array().sum(axis=0),
    },
}


def medians_s(name, url, check, rounds):
    times_s = {}
    with spread_dask.cluster() as client:
        for way, program in WAYS[name].items():
            run = spread_dask.runner(client, lambda program=program: [program(url)], [], [])
            check(np.asarray(run()[1][0].compute()))
            times_s[way] = statistics.median(run()[0] for _ in range(rounds))
    return times_s
