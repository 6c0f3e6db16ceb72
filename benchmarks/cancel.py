"""How long a cancel takes on afield, Ray, Dask and torch RPC, and what being stoppable costs.

Each system runs a kernel of a few seconds on a worker that holds its operand, and is told to
cancel it in the best way that keeps the worker's data. `error` is the time until a waiting caller
has its exception. `free` is the time until a small op on that worker has given its result and no
thread of the worker, or of a process under it, is running.
"""

import argparse
import contextlib
import ctypes
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import report
from compare import HERE, can_import, run_once

RUNNING_S = 0.5
KERNEL_S = 3
IDLE_WITHIN_S = 60


def python_loop(x):
    give_up_at = time.monotonic() + KERNEL_S
    while time.monotonic() < give_up_at:
        pass
    return 0


def blocking_c_call(x):
    # It holds the GIL and, unlike sleep, does not return for a signal.
    ctypes.PyDLL(None).system(f"sleep {KERNEL_S}".encode())
    return 0


KERNELS = {
    "matmul": ((4500, 4500), lambda xp, x: x @ x),
    "svd": ((2000, 2000), lambda xp, x: xp.linalg.svd(x)[1]),
    "sort": ((25_000_000,), lambda xp, x: xp.sort(x, stable=True)),
    "python loop": ((4,), lambda xp, x: python_loop(x)),
    "blocking C call": ((4,), lambda xp, x: blocking_c_call(x)),
}


def operand(name):
    return np.random.default_rng(0).random(KERNELS[name][0])


class Holder:
    """What a peer's worker keeps."""

    def load(self, name):
        self.x, self.kernel = operand(name), KERNELS[name][1]
        return os.getpid()

    def run(self):
        self.kernel(np, self.x)

    def small(self):
        return float(self.x.flat[0] + 1)


class Afield:
    def __init__(self):
        import afield

        self.af, self.context = afield, afield.connect()

    def load(self, name):
        af, kernel = self.af, KERNELS[name][1]
        self.x = af.asarray(operand(name)).wait()
        if self.x.size == 4:
            self.kernel = af.py_function(lambda x: kernel(np, x), shape=(), dtype="int64")
        else:
            self.kernel = lambda x: kernel(af, x)
        return self.context.workers[0].pid

    def start(self):
        with self.af.CancellationManager() as manager:
            result = self.kernel(self.x)
        return result.wait, manager.cancel

    def small(self):
        return float(self.x[(0,) * self.x.ndim] + 1)

    def close(self):
        self.context.close()


class Ray:
    def __init__(self):
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, logging_level="ERROR")
        # A second thread lets the small op in beside the kernel.
        self.ray, self.actor = ray, ray.remote(Holder).options(max_concurrency=2).remote()

    def load(self, name):
        return self.ray.get(self.actor.load.remote(name))

    def start(self):
        task = self.actor.run.remote()
        return lambda: self.ray.get(task), lambda: self.ray.cancel(task)

    def small(self):
        return self.ray.get(self.actor.small.remote())

    def close(self):
        self.ray.shutdown()


class Dask:
    def __init__(self):
        from distributed import Client

        self.client = Client(
            n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
        )

    def load(self, name):
        def make():
            holder = Holder()
            holder.load(name)
            return holder

        self.holder = self.client.submit(make, pure=False)
        return self.client.submit(lambda _: os.getpid(), self.holder).result()

    def start(self):
        future = self.client.submit(Holder.run, self.holder, pure=False)
        return future.result, future.cancel

    def small(self):
        return self.client.submit(Holder.small, self.holder, pure=False).result()

    def close(self):
        self.client.shutdown()


HELD = Holder()


def on_held(method, *arguments):
    return getattr(HELD, method)(*arguments)


class Torch:
    """torch RPC has no cancel. The nearest is a timeout, here at the moment of the cancel."""

    def __init__(self):
        from systems import free_port, torch_rpc

        # Its shared-memory transport has a thread that spins, so the worker would never be idle.
        os.environ.update(TCP="1", TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        port, self.rpc = free_port(), torch_rpc.rpc
        serve = (
            "from cancel import *; from systems.torch_rpc import join, rpc; "
            f"join(int(sys.argv[1]), {port}); rpc.shutdown()"
        )
        self.workers = [
            subprocess.Popen([sys.executable, "-c", serve, str(rank)], cwd=HERE) for rank in (0, 1)
        ]
        torch_rpc.join(2, port)

    def load(self, name):
        return self.rpc.rpc_sync("node0", on_held, ("load", name))

    def start(self):
        return self.rpc.rpc_async("node0", on_held, ("run",), timeout=RUNNING_S).wait, lambda: None

    def small(self):
        return self.rpc.rpc_sync("node0", on_held, ("small",))

    def close(self):
        for worker in self.workers:
            worker.kill()
        os._exit(0)


SYSTEMS = {"afield": Afield, "ray": Ray, "dask": Dask, "torch": Torch}


def idle_since(pid):
    """Waits until nothing of the worker's has run for 50 ms, and gives when that began."""
    worker, since = psutil.Process(pid), time.perf_counter()
    family, give_up_at = [worker, *worker.children(recursive=True)], since + IDLE_WITHIN_S
    while time.perf_counter() - since < 0.05:
        assert since < give_up_at, f"the worker is still busy after {IDLE_WITHIN_S} s"
        for process in family:
            with contextlib.suppress(OSError, psutil.Error):
                states = [
                    task.joinpath("stat").read_text().rpartition(")")[2].split()[0]
                    for task in Path(f"/proc/{process.pid}/task").iterdir()
                ]
                is_sleep = process.name() == "sleep" and "Z" not in states
                if "R" in states or is_sleep:
                    since = time.perf_counter()
        time.sleep(0.002)
    return since


def one_cancel(system, pid):
    idle_since(pid)
    wait, cancel = system.start()
    ended = []

    def waiter():
        with contextlib.suppress(BaseException):
            wait()
        ended.append(time.perf_counter())

    thread = threading.Thread(target=waiter)
    thread.start()
    time.sleep(RUNNING_S)
    start = time.perf_counter()
    cancel()
    thread.join()
    assert system.small() > 1
    free = idle_since(pid)
    return 1e3 * max(ended[0] - start, 0), 1e3 * (free - start)


def measure(name, repeats):
    system, figures = SYSTEMS[name](), {}
    for kernel in KERNELS:
        pid = system.load(kernel)
        errors, frees = zip(*[one_cancel(system, pid) for _ in range(repeats)], strict=True)
        figures[f"{kernel}: error"] = statistics.median(errors)
        figures[f"{kernel}: free"] = statistics.median(frees)
    print("FIGURES", json.dumps(figures), flush=True)
    system.close()


def product(x, u):
    return x @ x


def stencil(x, u):
    u[1:-1] = (x[:-2] + x[2:]) @ x / 2


# A step, and how many of them are issued. The last of each are more than a stream lets wait.
QUEUES = [
    (product, 15_000),
    (product, 30_000),
    (product, 60_000),
    (stencil, 3_000),
    (stencil, 8_000),
]


def behind_a_queue(repeats):
    """From the cancel of many queued steps on 200 x 200 matrices to the result of the next op."""
    import afield as af

    figures = {}
    with af.connect():
        x = af.asarray(np.random.default_rng(0).random((200, 200)))
        for step, count in QUEUES:
            times_ms = []
            for _ in range(repeats):
                u = af.zeros_like(x).wait()
                with af.CancellationManager() as manager:
                    for _ in range(count):
                        step(x, u)
                start = time.perf_counter()
                manager.cancel()
                assert float(x[0, 0] + 1) > 1
                times_ms.append(1e3 * (time.perf_counter() - start))
            figures[f"{count:,} of {step.__name__}"] = {"free": statistics.median(times_ms)}
    return figures


UNCANCELLED = {
    "matmul 4096², float32": ((4096, 4096), "float32", lambda xp, x: x @ x),
    "svd 1500²": ((1500, 1500), "float64", lambda xp, x: xp.linalg.svd(x)[1]),
    "sort of 128 MiB": ((2**24,), "float64", lambda xp, x: xp.sort(x, stable=False)),
    "fft of 128 MiB": ((2**23,), "complex128", lambda xp, x: xp.fft.fft(x)),
    "exp of 256 MiB": ((2**25,), "float64", lambda xp, x: xp.exp(x)),
    "sum of 512 MiB": ((2**26,), "float64", lambda xp, x: xp.sum(x)),
}


def overhead(repeats):
    """Time against the same NumPy call, in turns, with the same number of threads."""
    import afield as af

    figures = {}
    with af.connect():
        for name, (shape, dtype, kernel) in UNCANCELLED.items():
            array = np.random.default_rng(0).random(shape).astype(dtype)
            x, times = af.asarray(array).wait(), {"numpy": [], "afield": []}
            for _ in range(repeats + 1):
                for system, spent in times.items():
                    # OpenBLAS's threads spin for a while after a call.
                    time.sleep(0.3)
                    start = time.perf_counter()
                    kernel(np, array) if system == "numpy" else kernel(af, x).wait()
                    spent.append(time.perf_counter() - start)
            ms = {system: 1e3 * statistics.median(spent[1:]) for system, spent in times.items()}
            figures[name] = ms | {"ratio": ms["afield"] / ms["numpy"]}
    return figures


def helper_memory():
    """The peak of a sort of 512 MiB over the worker's processes, in copies of the operand."""
    import afield as af

    with af.connect(shared_memory=False) as context:
        x = af.random.default_rng(0).random(2**26).copy().wait()
        worker = psutil.Process(context.workers[0].pid)
        # Until the pools have let go of what making it took.
        time.sleep(5)

        def used():
            return sum(p.memory_full_info().pss for p in [worker, *worker.children(recursive=True)])

        before = peak = used()
        result = af.sort(x, stable=False)
        while True:
            peak = max(peak, used())
            with contextlib.suppress(TimeoutError):
                result.wait(0.005)
                return (peak - before) / x.nbytes


def compare_cancels(options):
    medians, failed = {}, []
    for name in options.systems:
        package = {"dask": "distributed"}.get(name, name)
        start = [sys.executable] if name == "afield" else [HERE / "isolated", options.peers_python]
        if not can_import(start, package):
            print(f"skipped {name}: it is not installed, or no network namespace can be made")
            continue
        figures = run_once([*start, __file__, "measure", name, str(options.repeats)])
        if figures is None:
            failed.append(name)
        for line, value in (figures or {}).items():
            medians.setdefault(line, {})[name] = value
    print(report.table("Milliseconds from the cancel", medians, report.number))
    return failed


def main():
    parts = ["cancels", "queues", "overhead", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--systems", nargs="*", choices=list(SYSTEMS), default=list(SYSTEMS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peers-python", default=sys.executable, help="a Python with the peers")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats is at least 1")
    failed = compare_cancels(options) if "cancels" in options.parts else []
    if "queues" in options.parts:
        title = "Milliseconds from the cancel of a queue (target 50)"
        print(report.table(title, behind_a_queue(options.repeats), report.number))
    if "overhead" in options.parts:
        print(report.table("Not cancelled, in ms", overhead(options.repeats), report.number))
    if "memory" in options.parts:
        print(f"\nA sort in the helper peaks at {helper_memory():.2f} operands, with its result.")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        main()
