"""Dask's side of `spread.py`: the programs of `spread_programs.py`, written for `dask.array`."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

import spread_programs as plain

RELEASE_TIMEOUT_S = 30


def stencil(u):
    for _ in range(plain.STENCIL_STEPS):
        # A task must not change its input.
        u = u.map_overlap(
            lambda block: plain.relax(block.copy()), depth=1, boundary="none", meta=u._meta
        )
    return [u]


def k_means(x):
    centres = x[: plain.CLUSTERS].compute()
    for _ in range(plain.LLOYD_STEPS):
        members = plain.memberships(np, x, centres)
        centres = (members.T @ x / members.sum(axis=0)[:, None]).compute()
    return [centres]


def _totals(block, centres):
    members = plain.memberships(np, block, centres)
    return np.column_stack([members.T @ block, members.sum(axis=0)])[None]


def k_means_by_blocks(x):
    centres = x[: plain.CLUSTERS].compute()
    for _ in range(plain.LLOYD_STEPS):
        chunks = (1, plain.CLUSTERS, x.shape[1] + 1)
        totals = x.map_blocks(_totals, centres, new_axis=2, chunks=chunks, dtype=x.dtype)
        totals = totals.sum(axis=0).compute()
        centres = totals[:, :-1] / totals[:, -1:]
    return [centres]


def fft(x):
    """Dask transforms only along an axis that is in one chunk. Its "p2p" rechunk is slower here."""
    columns = math.ceil(x.shape[1] / x.numblocks[0])
    return [da.fft.fft(da.fft.fft(x, axis=1).rechunk((-1, columns), method="tasks"), axis=0)]


class Rival(NamedTuple):
    program: Callable
    # Each has, for each input, the number of chunks along each axis. The fastest one counts.
    chunkings: list[list[tuple[int, ...]]]
    remark: str = ""


def by_rows(*counts):
    return [[(count, 1)] for count in counts]


# More chunks than these were slower, as were square ones for the stencil, and `dot` for `@`.
RIVALS = {
    "small_ops": [Rival(partial(plain.small_ops, da), [[(2,)]])],
    "arithmetic": [Rival(partial(plain.arithmetic, da), [[(2,)], [(8,)], [(32,)]])],
    "stencil": [Rival(stencil, by_rows(2, 8))],
    "svd": [Rival(da.linalg.svd, by_rows(8, 16, 32))],
    "k_means": [
        Rival(k_means, by_rows(2, 8)),
        Rival(k_means_by_blocks, by_rows(2, 8), ", against map_blocks"),
    ],
    "fft": [Rival(fft, by_rows(2, 4, 8))],
    "matmul": [Rival(partial(plain.matmul, da), [[(2, 1), (1, 1)], [(1, 2), (2, 1)]])],
}


@contextlib.contextmanager
def cluster():
    """Dask starts its workers with BLAS on one thread. With no limit, they never spill."""
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0}
    options |= {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    # By default its workers hand freed memory back at once, which slows work on many chunks.
    untrimmed = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
    with dask.config.set(untrimmed), Client(**options) as client:
        yield client


def scatter(client, array, counts):
    """In `counts` chunks along each axis, with the first half on the first worker."""
    sizes = tuple(math.ceil(n / count) for n, count in zip(array.shape, counts, strict=True))
    cuts = da.core.slices_from_chunks(da.core.normalize_chunks(sizes, array.shape))
    workers, blocks = sorted(client.nthreads()), np.empty(len(cuts), object)
    for n, cut in enumerate(cuts):
        block, worker = np.ascontiguousarray(array[cut]), workers[n * len(workers) // len(cuts)]
        [future] = client.scatter([block], [worker], hash=False, direct=True)
        blocks[n] = da.from_delayed(dask.delayed(future), block.shape, block.dtype)
    return da.block(blocks.reshape(counts).tolist())


def finish(results):
    results = dask.persist(*results)
    wait(results)
    return results


def runner(client, program, inputs, chunking):
    """A function that runs the program on persisted inputs, and gives its seconds and results."""
    placed = finish([scatter(client, *each) for each in zip(inputs, chunking, strict=True)])
    tasks = client.cluster.scheduler.tasks
    known = set(tasks)

    def run():
        # Dask would answer from the results of the last run, if it had not yet let them go.
        deadline = time.monotonic() + RELEASE_TIMEOUT_S
        while not known.issuperset(list(tasks)):
            assert time.monotonic() < deadline, "Dask still holds the results of an earlier run"
            time.sleep(0.005)
        started = time.perf_counter()
        results = finish(program(*placed))
        return time.perf_counter() - started, results

    return run
