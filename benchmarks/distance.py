"""What a round trip of 20 ms costs a chain of ops and a bulk transfer.

Usage: make bench-distance
Both columns go through the same proxy, which shares the machine's cores with the cluster.
"""

import contextlib
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import afield as af
from daemons import Daemons, free_address
from proxy import Proxy
from rig import ENV, TOKEN

ROUND_TRIP_S = 0.020
OPS = 10_000
BULK_BYTES = 256 * 2**20
REPEATS = 5


def hold_proxy(target, delay_s, parent):
    with Proxy(target, delay_s=delay_s) as proxy:
        parent.send(proxy.address)
        parent.recv()


@contextlib.contextmanager
def proxy_process(target, delay_s):
    """In a process of its own, so that it never waits for the client's GIL."""
    spawn = multiprocessing.get_context("spawn")
    near, far = spawn.Pipe()
    process = spawn.Process(target=hold_proxy, args=(target, delay_s, far), daemon=True)
    process.start()
    yield near.recv()
    near.send(None)
    process.join()


def median_s(action):
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def chain():
    x = af.zeros(4)
    for _ in range(OPS):
        x = x + 1
    assert x.numpy()[0] == OPS


def measure(round_trip_s, direct):
    listen, values = free_address(), np.ones(BULK_BYTES, np.uint8)
    with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
        address = daemons.coordinator(env=ENV).address
        far = daemons.enter_context(proxy_process(listen if direct else address, round_trip_s / 2))
        flags = ["--listen", listen, *["--advertise", far] * direct]
        daemons.worker(address, "far", *flags, env=ENV)
        daemons.connect(address if direct else far, token=TOKEN, direct=direct, shared_memory=False)
        held = af.asarray(values).wait()
        figures = {
            "one read, ms": 1e3 * median_s(af.zeros(4).numpy),
            f"{OPS} ops and a read, ms": 1e3 * median_s(chain),
            "put, MB/s": BULK_BYTES / 1e6 / median_s(lambda: af.asarray(values).wait()),
            "get, MB/s": BULK_BYTES / 1e6 / median_s(held.numpy),
        }
        daemons.shows_logs = False
    return figures


def main():
    print(f"{'':36}{'near':>9}{'20 ms':>9}{'change':>9}{'ratio':>7}")
    for route in ("relayed", "direct"):
        near, far = (measure(delay_s, route == "direct") for delay_s in (0, ROUND_TRIP_S))
        for name, before in near.items():
            label, after = f"{route}: {name}", far[name]
            print(f"{label:36}{before:9.1f}{after:9.1f}{after - before:+9.1f}{after / before:7.2f}")


if __name__ == "__main__":
    main()
