"""Everything that one context has on one worker."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.errors import AfieldError, CancelledError, ProtocolError
from afield_proto.bodies import Batch
from afield_proto.pipe import Pipe
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Lease
from afield_service.worker.backlog import Backlog
from afield_service.worker.exchange import Exchange
from afield_service.worker.executor import Executor
from afield_service.worker.host import Host
from afield_service.worker.memory import Account
from afield_service.worker.processes.user_python import UserPython
from afield_service.worker.runner import Runner
from afield_service.worker.scopes import Scopes
from afield_service.worker.store import Store

_log = logging.getLogger("afield.worker")


class HostedContext:
    def __init__(
        self, lease: Lease, host: Host, dial_peer: Callable[[int, Pipe], AfieldError | None]
    ) -> None:
        self.lease = lease
        self.ending: AfieldError | None = None
        self.store = Store()
        self._account = Account(host.memory, self.store, f"context {lease.context_id:016x}")
        self._backlog = Backlog(lease.limits)
        exchange = self._exchange = Exchange(
            self._account,
            dial_peer,
            self._take_parcel,
            lambda batch: self._executor.take(batch),
            may_share=lease.shared_memory,
            queued_bytes=lease.limits.queued_bytes,
        )
        self.scopes = Scopes(exchange.wake, exchange.client.post)
        self._user_python = UserPython(host.containers, exchange.client)
        self.runner = Runner(
            host,
            self._account,
            exchange,
            self.scopes[0],
            self._backlog.abandoned,
            self._user_python.kernels | {"read": host.reader.read} | host.shared_variables.kernels,
            host.ledger.open(lease.context_id),
        )
        self._executor: Executor = Executor(
            self.runner, self.scopes, exchange, self._backlog, lease.limits
        )
        self._lock = threading.Lock()
        threading.Thread(target=self._execute, name="afield-executor", daemon=True).start()

    def serve(self, hello: pb.Hello, hello_frame: bytes, call: Any) -> None:
        """Carry one epoch of the stream from the client or from a peer."""
        pipe = self._exchange.route_from(hello.peer).pipe
        try:
            pipe.answer(hello_frame, call)
        except Exception as error:
            self._fail(error)
        if self.ending:
            raise self.ending.anew()

    def activity(self) -> pb.Activity:
        return self._executor.activity()

    def end(self, why: AfieldError) -> None:
        """Stop its work and free its tensors."""
        with self._lock:
            if self.ending:
                return
            self.ending = why.anew()
        self._exchange.close()
        reason = CancelledError("the context has ended")
        self.scopes.cancel_all(reason)
        self.scopes[0].cancel(reason)
        self._backlog.close()

    def _take_parcel(self, parcel: pb.Parcel) -> None:
        client = self._exchange.client
        client.require_reader()
        for scope in parcel.scopes:
            self.scopes.update(scope)
        for loss in parcel.losses:
            self._exchange.lose(loss.incarnation, loss.reason)
        for batch in parcel.batches:
            self._executor.take(Batch.of(batch))
        if parcel.inquiries and client.has_room:
            client.post(pb.Parcel(activities=[self.activity()]))
        if parcel.abandoned:
            elsewhere = self._backlog.abandon({each.tensor for each in parcel.abandoned})
            client.post(pb.Parcel(abandoned=elsewhere))
            self._exchange.wake()

    def _execute(self) -> None:
        np.seterr(all="ignore")
        try:
            self._executor.serve()
        except Exception as error:
            self._fail(error)
        finally:
            self._executor.clear()
            self._account.close()
            self.runner.host.ledger.close(self.runner.tally)
            self._user_python.close()

    def _fail(self, error: Exception) -> None:
        if not self.ending:
            is_expected = isinstance(error, AfieldError)
            _log.warning(
                "context %016x: %s", self.lease.context_id, error, exc_info=not is_expected
            )
            self.end(ProtocolError(f"the worker ended the stream: {error}"))
