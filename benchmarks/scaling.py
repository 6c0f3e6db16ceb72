"""What a second worker gains, and what the collectives cost. Every process has one thread.

The two sides of each line take turns, and a figure is the median of its rounds. `all_reduce` needs
PyTorch for gloo, and `tokens` what examples/distilgpt2.py needs: `make bench-scaling` has both.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "AFIELD_ADDRESS": "", "AFIELD_RAY": ""}
sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

import data_parallel
import distilgpt2
import numpy as np

import afield as af
import report

REPEATS = 5


def seconds_each(run):
    """`run(n)` does the work n times, and waits for it."""
    run(2)
    started = time.perf_counter()
    run(REPEATS)
    return (time.perf_counter() - started) / REPEATS


def data_parallel_step_ms(stack, scale):
    ctx = stack.enter_context(af.connect(workers=2))
    rng, rows = np.random.default_rng(0), int(8192 * scale)
    images, labels = rng.normal(size=(rows, 512)).astype(np.float32), rng.integers(10, size=rows)
    weights = data_parallel.initial_weights([512, 1024, 1024, 10], np.float32)

    def on(devices):
        trainer = data_parallel.Trainer(devices, weights, images, labels)

        def run(steps):
            for _ in range(steps):
                trainer.step()
            ctx.sync()

        return lambda: 1e3 * seconds_each(run)

    return {"two workers": on(ctx.devices), "one worker": on(ctx.devices[:1])}


def gloo_member(rank, rendezvous, size, orders):
    import torch
    import torch.distributed as distributed

    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    x = torch.ones(size)

    def run(count):
        for _ in range(count):
            distributed.all_reduce(x)
        distributed.barrier()

    orders.send("ready")
    while orders.recv():
        orders.send(seconds_each(run))
    distributed.destroy_process_group()


def all_reduce_ms(stack, scale):
    """64 MiB of float32 on each of two members. Gloo uses TCP, and reduces in place."""
    size = int(2**24 * scale)

    def on_afield(shared_memory):
        ctx = stack.enter_context(af.connect(workers=2, shared_memory=shared_memory))
        parts = [af.ones(size, af.float32, device=device) for device in ctx.devices]

        def run(count):
            for _ in range(count):
                af.all_reduce(parts)
            ctx.sync()

        return lambda: 1e3 * seconds_each(run)

    rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
    spawn, members = multiprocessing.get_context("spawn"), []
    for rank in range(2):
        ours, theirs = spawn.Pipe()
        spawn.Process(
            target=gloo_member, args=(rank, rendezvous, size, theirs), daemon=True
        ).start()
        theirs.close()
        members.append(ours)
    for member in members:
        member.recv()
        stack.callback(member.send, False)

    def on_gloo():
        for member in members:
            member.send(True)
        return 1e3 * max(member.recv() for member in members)

    return {"afield": on_afield(True), "afield over TCP": on_afield(False), "gloo": on_gloo}


def tokens_a_second(stack, scale):
    """distilgpt2, after a prompt of 16 tokens."""
    ctx = stack.enter_context(af.connect(workers=2, memory_limit=distilgpt2.MEMORY_LIMIT))
    count = max(2, int(64 * scale))

    def of(model):
        def measure():
            tokens = model.generate(list(range(1000, 1016)))
            next(tokens)
            started = time.perf_counter()
            return len(list(itertools.islice(tokens, count))) / (time.perf_counter() - started)

        return measure

    return {"afield": of(distilgpt2.on_workers(*ctx.devices)), "NumPy": of(distilgpt2.on_numpy())}


# The last system of each is the one that the others are compared with.
WORKLOADS = {"data_parallel": data_parallel_step_ms, "all_reduce": all_reduce_ms}
WORKLOADS["tokens"] = tokens_a_second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="below 1, shrinks every workload")
    parser.add_argument("--json", type=Path, help="write every round here")
    options = parser.parse_args()
    if options.rounds < 1 or not 0.001 <= options.scale <= 1:
        parser.error("--rounds is at least 1, and --scale is from 0.001 to 1")

    results = {}
    for workload in map(WORKLOADS.get, options.workloads):
        with contextlib.ExitStack() as stack:
            systems = workload(stack, options.scale)
            rounds = results[workload.__name__] = {name: [] for name in systems}
            for _, name in itertools.product(range(options.rounds), systems):
                rounds[name].append(systems[name]())
        medians = {name: statistics.median(figures) for name, figures in rounds.items()}
        rival, theirs = list(medians.items())[-1]
        is_rate = workload is tokens_a_second
        speeds = {name: m / theirs if is_rate else theirs / m for name, m in medians.items()}
        cells = {"median": medians, f"speed over {rival}": speeds}
        print(report.table(workload.__name__, cells, report.number))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
