"""Runs a worker until it is told to stop."""

import contextlib
import gc
import logging
import os
import queue
import signal
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from afield_core import ops
from afield_core.errors import AfieldError
from afield_proto import limits
from afield_proto.shm import heap
from afield_proto.transports import rpc
from afield_proto.transports.local import LocalListener
from afield_service.config.settings import SettingsError, WorkerSettings
from afield_service.serving import grpc_server
from afield_service.worker.registration import Registration
from afield_service.worker.service import Worker

_log = logging.getLogger("afield.worker")
# Each open stream holds a thread. They are made on demand, so this only has to be out of reach.
_CALL_THREADS = 2_000_000
_FAREWELL_S = 1.0
_SIGNAL_CHECK_S = 1.0
_CHECKS_BETWEEN_TRIMS = 5


class RunningWorker:
    """A worker's servers and registration, which take over a daemon's or Ray actor's process.

    gRPC's server has one thread that polls for all calls, and an afield-call thread for each open
    call. A signal handler or afield-registration ends `wait` through a queue, so there is no lock.
    """

    def __init__(self, settings: WorkerSettings, stop_signals: Iterable[int] = ()) -> None:
        # NumPy's warnings concern a client's values, which whoever reads this log knows nothing of.
        warnings.simplefilter("ignore")
        grpc_server.allow_many_descriptors()
        ops.table()
        worker = Worker(settings)
        server = grpc.server(
            ThreadPoolExecutor(_CALL_THREADS, "afield-call"),
            handlers=[grpc_server.handlers(rpc.WORKER, worker, settings.access)],
            options=grpc_server.server_options(settings, limits.PING_INTERVAL_S),
        )
        health_service = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        registration = Registration(worker, health_service)
        address = grpc_server.listen(server, settings.listen, settings.access)
        advertised = settings.advertise or settings.listen
        worker.info.address = str(advertised._replace(port=advertised.port or address.port))
        server.start()
        if not settings.no_local_socket:
            _listen_locally(worker)
        _log.info("worker %r listening on %s", worker.info.name, address)
        gc.freeze()

        self._worker, self._server, self._registration = worker, server, registration
        self._stops: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        for number in stop_signals:
            signal.signal(number, lambda *_: self.stop())
        self._registering = threading.Thread(
            target=self._stay_registered, name="afield-registration", daemon=True
        )
        self._registering.start()

    def stop(self) -> None:
        """Make `wait` return. A signal handler may call it."""
        self._stops.put(None)

    def wait(self) -> None:
        """Leave the cluster after `stop`, or raise if the coordinator refuses the worker."""
        if error := self._next_stop():
            self._server.stop(None)
            raise SettingsError(str(error)) if isinstance(error, AfieldError) else error
        self._registration.leave()
        self._worker.named_contexts.end_runs(_FAREWELL_S)
        self._registering.join(_FAREWELL_S)
        self._worker.runtime.close()

    def _next_stop(self) -> Exception | None:
        # A signal that another thread takes does not wake this one, which runs its handler.
        while True:
            for _ in range(_CHECKS_BETWEEN_TRIMS):
                with contextlib.suppress(queue.Empty):
                    return self._stops.get(timeout=_SIGNAL_CHECK_S)
            heap.trim()

    def _stay_registered(self) -> None:
        try:
            self._registration.maintain()
        except Exception as error:
            self._stops.put(error)


def _listen_locally(worker: Worker) -> None:
    settings = worker.settings
    try:
        listener = LocalListener(settings.access, settings.message_bytes, worker.serve_socket)
        worker.info.socket.CopyFrom(listener.reference)
    except OSError as error:
        _log.debug("all streams go over gRPC, since there can be no local socket: %s", error)


def serve(settings: WorkerSettings) -> NoReturn:
    RunningWorker(settings, (signal.SIGTERM, signal.SIGINT)).wait()
    logging.shutdown()
    # A kernel may be running, and the interpreter cannot be finalized under it.
    os._exit(0)
