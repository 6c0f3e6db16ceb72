"""How soon a new program has a result from a warm cluster, and what an idle cluster costs.

Usage: python operations.py [--programs 20] [--idle-seconds 30]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

import afield as af
from afield_proto import warm

WORKERS = 2
# After their first context, workers start a helper process.
SETTLE_S = 5
ATTACH = """
import time
import afield as af

started = time.perf_counter()
with af.connect(reuse=True):
    assert af.arange(4).sum().item() == 6
    print(time.perf_counter() - started)
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE).stdout


def cpu_seconds(processes):
    """From the scheduler, since a process's own count moves in steps of 10 ms."""
    total_ns = 0
    for process in processes:
        for thread in process.threads():
            path = f"/proc/{process.pid}/task/{thread.id}/schedstat"
            with contextlib.suppress(FileNotFoundError), open(path) as file:
                total_ns += int(file.read().split()[0])
    return total_ns / 1e9


def idle_percent(pid, seconds):
    coordinator = psutil.Process(pid)
    processes = [coordinator, *coordinator.children(recursive=True)]
    before = cpu_seconds(processes)
    time.sleep(seconds)
    return 100 * (cpu_seconds(processes) - before) / seconds


def settled_percent(seconds):
    time.sleep(SETTLE_S)
    return idle_percent(warm.find().pid, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=20)
    parser.add_argument("--idle-seconds", type=float, default=30)
    options = parser.parse_args()
    os.environ.pop("AFIELD_ADDRESS", None)
    with tempfile.TemporaryDirectory() as os.environ["AFIELD_STATE_DIR"]:
        python("-m", "afield_service", "up", "--detach", f"--workers={WORKERS}")
        try:
            times_ms = [1000 * float(python("-c", ATTACH)) for _ in range(options.programs)]
            print(
                f"Attach and first result, after imports: median {statistics.median(times_ms):.1f}"
                f" ms, slowest of {options.programs} programs {max(times_ms):.1f} ms"
            )
            print(f"A coordinator and {WORKERS} workers, idle, in percent of one core:")
            print(f"  with no context    {settled_percent(options.idle_seconds):.2f}")
            with af.connect(reuse=True) as context:
                for device in context.devices:
                    af.ones(1, device=device).wait()
                print(f"  with one context   {settled_percent(options.idle_seconds):.2f}")
        finally:
            python("-m", "afield_service", "down")


if __name__ == "__main__":
    main()
