"""What TLS and a round trip of 20 ms cost ops and transfers, and what a slow link costs a cancel.

Usage: make bench-distance
The proxy shares the machine's cores with the cluster, so it has a column without a delay too.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import afield as af
import report
from daemons import Daemons, free_address
from proxy import Bottleneck, Proxy
from rig import ENV, TOKEN, Rig
from scenes import in_thread
from workloads import BULK_BYTES, SCALE, median_seconds

ROUTES = ["relayed", "direct"]
ROUND_TRIPS_S = {"no TLS": None, "no proxy": None, "proxy": 0, "20 ms": 0.020}
OPS = 10_000
SLOW_BITS_PER_S = {"10 Mbit/s": 10e6, "1 Mbit/s": 1e6, "256 kbit/s": 256e3}
# How long a transfer on a slow link takes, and how long it has run when it is cancelled.
SLOW_S = 4 * SCALE


def hold_proxy(target, delay_s, parent):
    with Proxy(target, delay_s=delay_s) as proxy:
        parent.send(proxy.address)
        parent.recv()


@contextlib.contextmanager
def reached(target, round_trip_s):
    """The address to dial. A proxy has a process of its own, so it never waits for our GIL."""
    if round_trip_s is None:
        yield target
        return
    spawn = multiprocessing.get_context("spawn")
    near, far = spawn.Pipe()
    process = spawn.Process(target=hold_proxy, args=(target, round_trip_s / 2, far))
    process.start()
    far.close()
    try:
        yield near.recv()
    finally:
        process.kill()
        process.join()


def chain():
    x = af.zeros(4)
    for _ in range(OPS):
        x = x + 1
    assert x.numpy()[0] == OPS


@contextlib.contextmanager
def device_at(round_trip_s, direct, tls):
    listen, env = free_address(), ENV | {"AFIELD_NO_TLS": str(not tls)}
    with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
        address = daemons.coordinator(env=env).address
        far = daemons.enter_context(reached(listen if direct else address, round_trip_s))
        flags = ["--listen", listen, *["--advertise", far] * direct]
        daemons.worker(address, "far", *flags, env=env)
        options = {"token": TOKEN, "tls": tls, "direct": direct, "shared_memory": False}
        yield daemons.connect(address if direct else far, **options).devices[0]
        daemons.shows_logs = False


def in_turns(devices, action, repeats, warmups=0):
    """The median seconds on each. The machine drifts by more than a round trip within seconds."""
    seconds = {column: [] for column in devices}
    for _ in range(repeats):
        for column, device in devices.items():
            with af.device(device):
                seconds[column].append(median_seconds(lambda c=column: action(c), 1, warmups))
    return {column: statistics.median(each) for column, each in seconds.items()}


def measure(direct):
    values = np.ones(BULK_BYTES, np.uint8)
    with contextlib.ExitStack() as stack:
        devices = {
            column: stack.enter_context(device_at(round_trip_s, direct, column != "no TLS"))
            for column, round_trip_s in ROUND_TRIPS_S.items()
        }
        held = {column: af.asarray(values, device=at).wait() for column, at in devices.items()}
        # A worker gives its spare buffers back between turns, and fresh pages are slow to fill.
        rates = {
            "put, MB/s": in_turns(devices, lambda _: af.asarray(values).wait(), 3, warmups=2),
            "get, MB/s": in_turns(devices, lambda column: held[column].numpy(), 3, warmups=1),
        }
        times = {
            "one read, ms": in_turns(devices, lambda _: af.zeros(4).numpy(), 31),
            f"{OPS:,} ops and a read, ms": in_turns(devices, lambda _: chain(), 31),
        }
    return {
        line: {
            column: BULK_BYTES / 1e6 / s if line in rates else 1e3 * s for column, s in row.items()
        }
        for line, row in (rates | times).items()
    }


def share_of_line(bits_per_s, transfer):
    """`transfer` takes a number of bytes."""
    nbytes, began_at = round(SLOW_S * bits_per_s / 8), time.perf_counter()
    transfer(nbytes)
    return 100 * 8 * nbytes / bits_per_s / (time.perf_counter() - began_at)


def cancel_seconds(work):
    """From the cancel of work that fills the line until the answer to the next read."""
    manager = af.CancellationManager()

    def repeat():
        with manager:
            while manager.reason is None:
                work()

    working = in_thread(repeat)
    time.sleep(SLOW_S)
    began_at = time.perf_counter()
    manager.cancel()
    af.zeros(4).numpy()
    working.exception()
    return time.perf_counter() - began_at


def measure_slow(direct, bits_per_s):
    """All of the client's connections share one queue of no bound, as in an SSH tunnel."""
    values, rng = np.ones(2**24, np.uint8), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
        rig = Rig(daemons, workers=1)
        rig.front.bottleneck = Bottleneck(bits_per_s)
        if direct:
            rig.workers["a"].inward.bottleneck = rig.front.bottleneck
        rig.connect(direct=direct, shared_memory=False)
        held, daemons.shows_logs = af.ones(len(values), dtype=af.uint8).wait(), False
        transfers = {
            "put": lambda nbytes: af.asarray(values[:nbytes]).wait(),
            "get": lambda nbytes: held[:nbytes].numpy(),
        }
        works = {
            "a put": lambda: af.asarray(values).wait(),
            "a get": held.numpy,
            "puts of 250 kB": lambda: af.asarray(values[:250_000]),
            "puts of 1 kB": lambda: af.asarray(values[:1000]),
            "operands of 4 kB": lambda: held[:4000] + rng.integers(256, size=4000, dtype=np.uint8),
            "ops": lambda: held[:4] + 1,
        }
        return {
            f"{name}, % of the line": share_of_line(bits_per_s, transfer)
            for name, transfer in transfers.items()
        } | {f"cancel {name}, s": cancel_seconds(work) for name, work in works.items()}


def print_far(route):
    rows = measure(route == "direct")
    for row in rows.values():
        row["TLS over none"] = row["no proxy"] / row["no TLS"]
        row["20 ms less proxy"] = row["20 ms"] - row["proxy"]
        row["20 ms over proxy"] = row["20 ms"] / row["proxy"]
        row["20 ms over no proxy"] = row["20 ms"] / row["no proxy"]
    print(report.table(route.capitalize(), rows, report.number), flush=True)


def print_slow(route):
    rows = {}
    for column, bits_per_s in SLOW_BITS_PER_S.items():
        for line, figure in measure_slow(route == "direct", bits_per_s).items():
            rows.setdefault(line, {})[column] = figure
    print(report.table(f"{route.capitalize()}, on a slow link", rows, report.number), flush=True)


def main():
    links = {"far": print_far, "slow": print_slow}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--links", nargs="+", choices=links, default=list(links))
    arguments = parser.parse_args()
    for link in arguments.links:
        for route in arguments.routes:
            links[link](route)


if __name__ == "__main__":
    main()
