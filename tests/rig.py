"""A cluster of real processes, with a proxy on each leg for a test to break."""

import contextlib
import os
import signal
from dataclasses import dataclass

import psutil

from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1 import cluster_pb2
from daemons import Process, until
from proxy import Proxy

TOKEN = "the-rigs-own-token-of-some-length"
ENV = {"AFIELD_TOKEN": TOKEN}


@dataclass
class RiggedWorker:
    process: Process
    # Its registration, and its other calls to the coordinator.
    outward: Proxy
    # Relayed streams, direct ones, cancels, and copies from other workers.
    inward: Proxy

    def status(self):
        return _status(rpc.WORKER, self.inward.target)


class Rig:
    """A stream on a worker's socket would pass no proxy, so workers have one only if `is_local`."""

    def __init__(self, daemons, *flags, workers=2, worker_flags=(), seed=0, is_local=False):
        self._daemons, self._flags, self._seed = daemons, flags, seed
        self._worker_flags = worker_flags if is_local else (*worker_flags, "--no-local-socket")
        self.coordinator = daemons.coordinator(*flags, env=ENV)
        self.address = self.coordinator.address
        # Between the clients and the coordinator.
        self.front = self._proxy(self.address)
        self.workers = {}
        self.add_workers(*"abcdefgh"[:workers])

    def add_workers(self, *names, outward_delay_s=0.0):
        for name in names:
            outward, inward = self._proxy(self.address, outward_delay_s), self._proxy()
            flags = "--advertise", inward.address, *self._worker_flags
            process = self._daemons.worker(outward.address, name, *flags, env=ENV)
            self.workers[name] = RiggedWorker(process, outward, inward)
        for worker in map(self.workers.get, names):
            worker.inward.target = worker.process.expect(r"listening on ([^\s\"]+)")[1]
        for worker in map(self.workers.get, names):
            worker.process.expect("registered with")

    def connect(self, **options):
        options = {"workers": len(self.workers), "token": TOKEN} | options
        return self._daemons.connect(self.front.address, **options)

    def kill_coordinator(self):
        self.coordinator.kill()
        self.coordinator.wait()

    def start_coordinator(self):
        self.coordinator = self._daemons.coordinator(*self._flags, listen=self.address, env=ENV)

    def status(self):
        return _status(rpc.COORDINATOR, self.address)

    def coordinator_stub(self):
        return self._daemons.enter_context(_stub(rpc.COORDINATOR, self.address))

    def until_empty(self):
        """Wait until every worker says that it holds no context."""
        until(lambda: not any(worker.status().contexts for worker in self.workers.values()))

    def _proxy(self, target=None, delay_s=0.0):
        self._seed += 1
        return self._daemons.enter_context(Proxy(target, delay_s=delay_s, seed=self._seed))


def _stub(service, address):
    return contextlib.closing(rpc.Stub(service, Address.parse(address), Access(TOKEN)))


def _status(service, address):
    with _stub(service, address) as stub:
        return stub.call("Status", cluster_pb2.Empty(), 30)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
