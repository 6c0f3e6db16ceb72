"""Random ops under random faults, checked against NumPy, with each process's memory tracked."""

import collections
import ctypes
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import afield as af
from daemons import until
from rig import TOKEN, Rig, frozen

MiB = 2**20
SIZES = [8, 4096, 2**17, 2**19]
TENSORS = 8
STEPS_IN_A_CONTEXT = 3000
# From the second quarter of the run to the last. Pools and allocators hold about this much.
ALLOWED_GROWTH_MIB = 64


class MallocInfo(ctypes.Structure):
    """See mallinfo2(3)."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def allocated_mib():
    """What this process has from glibc's malloc and has not freed. None with another C library.

    A leak shows here. Resident memory also counts the freed blocks that malloc keeps in each of its
    arenas, and those fill up for minutes as threads come and go.
    """
    if mallinfo2 := getattr(ctypes.CDLL(None), "mallinfo2", None):
        mallinfo2.restype = MallocInfo
        info = mallinfo2()
        return (info.uordblks + info.hblkhd) / MiB
    return None


def compute(rig, draw, is_over, tally):
    """One context after another. Only the worker that gets killed may lose a tensor."""
    while not is_over.is_set():
        options = {"direct": draw.random() < 0.5, "shared_memory": draw.random() < 0.5}
        with af.connect(rig.front.address, token=TOKEN, timeout=60, lease=60, **options) as context:
            pairs = [None] * TENSORS
            for _ in range(STEPS_IN_A_CONTEXT):
                if is_over.is_set():
                    break
                index = draw.randrange(TENSORS)
                try:
                    pairs[index] = step(context, draw, pairs[index], tally)
                except af.WorkerLostError as error:
                    assert "worker c" in str(error) or "shared memory" in str(error), error
                    pairs[index] = None
                    tally["tensors lost with a killed worker"] += 1
            pairs.clear()
            while not is_synced(context):
                pass
            assert context.stats().live_tensors == 0, "a tensor leaked"
        tally["contexts"] += 1


def is_synced(context):
    try:
        context.sync()
    except af.WorkerLostError:
        return False
    return True


def step(context, draw, pair, tally):
    device, number = draw.choice(context.devices), draw.randrange(1, 100)
    tally["steps"] += 1
    if pair is None or draw.random() < 0.02:
        values = np.arange(draw.choice(SIZES)) * number
        return af.asarray(values, device=device), values
    x, values = pair
    match draw.randrange(8):
        case 0:
            x = x.to_device(device)
        case 1:
            x, values = (x * number + 1) % 1009, (values * number + 1) % 1009
        case 2:
            x, values = af.roll(x, number), np.roll(values, number)
        case 3:
            with af.CancellationManager() as manager:
                af.cumulative_sum(x.to_device(device))
            manager.cancel()
        case 4:
            assert np.array_equal(x.numpy(), values), "a tensor differs from NumPy's"
            tally["reads equal to NumPy's"] += 1
        case _:
            x[::2] += number
            values[::2] += number
    return x, values


def break_something(rig, draw):
    """Gives the name of what it did."""
    workers = rig.workers.values()
    proxy = draw.choice([rig.front, *(w.inward for w in workers), *(w.outward for w in workers)])
    name = draw.choice(["cuts"] * 4 + ["stalls", "freezes"] * 2 + ["workers killed", "restarts"])
    if name == "cuts":
        with proxy.cutting(100, 4 * MiB):
            time.sleep(1)
        proxy.cut_all()
    elif name == "stalls":
        with proxy.stalled():
            time.sleep(draw.uniform(0, 3))
    elif name == "freezes":
        with frozen(draw.choice([rig.coordinator, *(w.process for w in workers)]).pid):
            time.sleep(draw.uniform(0, 3))
    elif name == "workers killed":
        rig.workers["c"].process.kill()
        rig.add_workers("c")
    else:
        rig.kill_coordinator()
        rig.start_coordinator()
    return name


def run(daemons, duration_s, seed):
    print(f"a soak of {duration_s:g} s, seed {seed}")
    rig, draw = Rig(daemons, workers=3, seed=seed, is_local=True), random.Random(seed)
    is_over, tallies = threading.Event(), [collections.Counter() for _ in range(3)]
    memory, stop_at = collections.defaultdict(list), time.monotonic() + duration_s
    with ThreadPoolExecutor(2) as pool:
        clients = [
            pool.submit(compute, rig, random.Random(draw.random()), is_over, tally)
            for tally in tallies[1:]
        ]
        try:
            while time.monotonic() < stop_at and not any(each.done() for each in clients):
                time.sleep(draw.uniform(0, 2))
                pids = {"the client": None, "the coordinator": rig.coordinator.pid}
                pids |= {f"worker {name}": rig.workers[name].process.pid for name in "ab"}
                for name, pid in pids.items():
                    memory[name].append(psutil.Process(pid).memory_info().rss / MiB)
                if allocated := allocated_mib():
                    memory["the client's blocks in use"].append(allocated)
                tallies[0][break_something(rig, draw)] += 1
        finally:
            is_over.set()
        for client in clients:
            client.result()
    print(
        *(f"  {count} {what}" for what, count in sum(tallies, collections.Counter()).items()),
        sep="\n",
    )
    # A close that a fault swallowed is made up for by the lease.
    until(lambda: not any(worker.status().contexts for worker in rig.workers.values()), 120)
    growths = []
    for name, samples in memory.items():
        quarters = [statistics.median(part) for part in np.array_split(samples, 4) if len(part)]
        print(f"  {name}, by quarter: {', '.join(f'{mib:.0f}' for mib in quarters)} MiB")
        growths.append(quarters[-1] - max(quarters[:2]))
    assert max(growths) < ALLOWED_GROWTH_MIB, "memory did not stay flat"
