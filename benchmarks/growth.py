"""Time and memory at one size and at ten times that: of ops, of live tensors and of bytes.

Each figure comes from a fresh client and cluster. Memory is the peak growth of the client, the
coordinator and the worker together; shared memory counts in each process that touches it.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import afield as af
import memory
import report


def chain(count):
    x = one = af.ones(4)
    for _ in range(count):
        x = x + one
    assert x[0].item() == count + 1


def live_tensors(count):
    one = af.ones(4)
    held = [one + one for _ in range(count)]
    assert held[-1][0].item() == 2
    return held


def put_and_read(mib):
    x = af.asarray(np.ones(mib * 2**17))
    assert x.numpy().min() == 1
    return x


WORK = {
    "ops in a chain": (chain, 50_000),
    "live tensors": (live_tensors, 50_000),
    "MiB put and read": (put_and_read, 100),
}


def measure(work, size):
    with af.connect() as context:
        worker = psutil.Process(context.workers[0].pid)
        work(1)
        with memory.peaks() as grown_mib:
            started = time.perf_counter()
            # Freeing what it holds is no part of the time.
            _held = work(size)
            seconds = time.perf_counter() - started
        # A worker starts its helpers at about this time, whatever the work.
        helpers = {helper.pid for helper in worker.children(recursive=True)}
    return seconds, sum(mib for pid, mib in grown_mib.items() if pid not in helpers)


def measure_afresh(work, size):
    """A client that has run before would grow into the heap that it freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, work, size).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds is at least 1")
    figures = {}
    for name, (work, size) in WORK.items():
        rounds = [
            (*measure_afresh(work, size), *measure_afresh(work, 10 * size))
            for _ in range(options.rounds)
        ]
        s, mib, large_s, large_mib = map(statistics.median, zip(*rounds, strict=True))
        figures[f"{size:,} {name}"] = {
            "s": s,
            "s at 10x": large_s,
            "time ratio": large_s / s,
            "MiB": mib,
            "MiB at 10x": large_mib,
            "memory ratio": large_mib / mib,
        }
    print(report.table(f"Growth, median of {options.rounds} round(s)", figures, report.number))


if __name__ == "__main__":
    main()
