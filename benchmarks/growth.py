"""Time and memory at one size and at ten times that: of ops, of live tensors and of bytes."""

import time

import numpy as np
import psutil

import afield as af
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


def round_trip(mib):
    x = af.asarray(np.ones(mib * 2**17))
    assert x.numpy()[-1] == 1
    return x


def measure(work, size):
    """Seconds, and how much the client and the worker hold afterwards, in a fresh cluster."""
    with af.connect() as context:
        processes = psutil.Process(), psutil.Process(context.workers[0].pid)
        chain(10)
        before = sum(process.memory_full_info().pss for process in processes)
        start = time.perf_counter()
        held = work(size)
        seconds = time.perf_counter() - start
        grown = sum(process.memory_full_info().pss for process in processes) - before
        del held
    return seconds, grown / 2**20


def main():
    figures = {}
    for name, work, size in [
        ("ops", chain, 100_000),
        ("live tensors", live_tensors, 100_000),
        ("MiB put and read", round_trip, 200),
    ]:
        (small_s, small_mib), (large_s, large_mib) = measure(work, size), measure(work, 10 * size)
        figures[f"{size:,} {name}"] = {
            "s": small_s,
            "s at 10x": large_s,
            "MiB": small_mib,
            "MiB at 10x": large_mib,
        }
    print(report.table("Growth", figures, report.number))


if __name__ == "__main__":
    main()
