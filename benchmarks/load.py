"""A coordinator under load: many clients, many workers, and a soak with random faults.

Usage: make bench-load ARGS="[clients] [workers] [soak] [--clients N] [--workers N] [--soak 10m]"
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

import afield as af
import soak
from afield_core.units import parse_duration
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.config.settings import WorkerSettings
from afield_service.serving import grpc_server
from daemons import Daemons, until
from rig import ENV, TOKEN
from scenes import minutes_of_work

SPAWN = multiprocessing.get_context("spawn")
CLIENT_PROCESSES = 4
WORK_S = 10


def spread(seconds):
    return f"median {1e3 * statistics.median(seconds):.1f} ms, worst {1e3 * max(seconds):.1f} ms"


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


@contextlib.contextmanager
def health_checks(address):
    """Times one health check after another while the block runs."""
    seconds, is_over = [], threading.Event()

    def check_on():
        options = [("grpc.enable_http_proxy", 0)]
        with Access(TOKEN).open_channel(Address.parse(address), options, grpc) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            while not is_over.wait(0.1):
                seconds.append(timed(lambda: check(health_pb2.HealthCheckRequest(), 30)))

    with ThreadPoolExecutor(1) as pool:
        checking = pool.submit(check_on)
        try:
            yield
        finally:
            is_over.set()
        checking.result()
    print(f"  health check meanwhile: {spread(seconds)}")


def run_clients(address, count, all_connected):
    """Each client keeps a round trip in flight, and checks each answer. Gives their number."""
    grpc_server.allow_many_descriptors()

    def work(index):
        x, trips = starts[index], 0
        while time.monotonic() < stop_at:
            for _ in range(10):
                x = x + index
            trips += 1
            assert float(x[0]) == 10 * index * trips
        return trips

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(count) as pool:
        opened = pool.map(lambda _: af.connect(address, token=TOKEN, timeout=60), range(count))
        contexts = [stack.enter_context(context) for context in opened]
        starts = [
            af.zeros(16, device=each.devices[n % 2]).wait() for n, each in enumerate(contexts)
        ]
        all_connected.wait(300)
        stop_at = time.monotonic() + WORK_S
        return sum(pool.map(work, range(count)))


def time_a_cancel(context):
    """From the cancel of running work until the worker has answered what was queued behind it."""
    with af.CancellationManager() as manager:
        running = minutes_of_work(products=50)
    with contextlib.suppress(TimeoutError):
        running.wait(timeout=0.1)
    return timed(lambda: (manager.cancel(), context.sync()))


def many_clients(daemons, count):
    print(f"{count} clients on two workers, for {WORK_S} s")
    # So that they come in over TLS and the relay, as from other hosts.
    address, cancels = daemons.up("--no-local-socket", workers=2, env=ENV).address, []
    shares = [len(range(first, count, CLIENT_PROCESSES)) for first in range(CLIENT_PROCESSES)]
    with (
        af.connect(address, token=TOKEN) as context,
        SPAWN.Manager() as shared,
        ProcessPoolExecutor(CLIENT_PROCESSES, SPAWN) as pool,
    ):
        barrier = shared.Barrier(CLIENT_PROCESSES + 1)
        running = [pool.submit(run_clients, address, share, barrier) for share in shares]
        barrier.wait(300)
        with health_checks(address):
            while not any(each.done() for each in running):
                cancels.append(time_a_cancel(context))
        trips = sum(each.result() for each in running)
    print(f"  cancel meanwhile: {spread(cancels)}")
    print(f"  {trips / WORK_S:.0f} round trips a second, each of 11 ops, with no error")


class SimulatedWorker:
    """It registers and answers for its status as a worker does, on a port of its own."""

    def __init__(self, index):
        self.info = pb.WorkerInfo(
            name=f"simulated-{index}", incarnation=index + 1, devices=["cpu"], cores=str(index // 8)
        )

    async def Status(self, request, call):
        return pb.WorkerStatus(info=self.info, answered=True)

    async def serve(self, coordinator):
        handler = grpc.unary_unary_rpc_method_handler(
            self.Status, pb.Empty.FromString, pb.WorkerStatus.SerializeToString
        )
        table = grpc.method_handlers_generic_handler(rpc.WORKER.full_name, {"Status": handler})
        options = grpc_server.server_options(WorkerSettings(), ping_interval_s=10)
        self.server = grpc.aio.server(handlers=[table], options=options)
        self.info.address = str(
            grpc_server.listen(self.server, Address("127.0.0.1", 0), Access(TOKEN))
        )
        await self.server.start()
        stub = rpc.Stub(rpc.COORDINATOR, Address.parse(coordinator), Access(TOKEN), aio=True)
        while True:
            with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
                call = stub.start("Register", None)
                await call.write(pb.WorkerReport(info=self.info))
                async for _ in call:
                    pass
            await asyncio.sleep(0.1)


def run_workers(address, count):
    async def serve_all():
        await asyncio.gather(*(SimulatedWorker(index).serve(address) for index in range(count)))

    grpc_server.allow_many_descriptors()
    asyncio.run(serve_all())


def many_workers(daemons, count):
    print(f"{count} simulated workers, each on its own port and connections")
    coordinator = daemons.coordinator(env=ENV)
    process = psutil.Process(coordinator.pid)
    fleet = SPAWN.Process(target=run_workers, args=(coordinator.address, count), daemon=True)
    context = daemons.connect(coordinator.address, token=TOKEN, workers=0)
    stub = rpc.Stub(rpc.COORDINATOR, Address.parse(coordinator.address), Access(TOKEN))

    def phase(name, action):
        cpu_s = sum(process.cpu_times()[:2])
        seconds = timed(action)
        cpu_s, mib = sum(process.cpu_times()[:2]) - cpu_s, process.memory_info().rss / 2**20
        print(f"  {name}: {seconds:.2f} s; the coordinator took {cpu_s:.2f} s and {mib:.0f} MiB")

    def ask_status():
        answered = sum(each.answered for each in stub.call("Status", pb.Empty(), 60).workers)
        print(f"  {answered} answered for their status")

    with health_checks(coordinator.address), contextlib.closing(stub):
        fleet.start()
        phase("all joined", lambda: until(lambda: len(context.workers) == count, 300))
        view_id = context.view_id
        phase("idle", lambda: time.sleep(15))
        phase("status", ask_status)
        phase("connect", lambda: af.connect(coordinator.address, token=TOKEN).close())
        assert context.view_id == view_id, "a worker was taken for dead"
        fleet.kill()
        phase("all killed and noticed", lambda: until(lambda: not context.workers, 300))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="clients, workers or soak; by default all")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--soak", type=parse_duration, default="10m")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    parts = {
        "clients": lambda daemons: many_clients(daemons, given.clients),
        "workers": lambda daemons: many_workers(daemons, given.workers),
        "soak": lambda daemons: soak.run(daemons, given.soak, given.seed),
    }
    if unknown := set(given.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
            parts[name](daemons)
            # Only a failure needs the daemons' logs.
            for log in Path(folder).glob("*.log"):
                assert "Traceback" not in log.read_text(), log.read_text().partition("Traceback")[2]
            daemons.shows_logs = False


if __name__ == "__main__":
    main()
