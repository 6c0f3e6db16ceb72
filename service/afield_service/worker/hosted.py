"""Everything that one context has on one worker."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator

import grpc
import numpy as np

from afield_core.errors import AfieldError, CancelledError, ContextLostError, ProtocolError
from afield_proto import limits
from afield_proto.pipe import Pipe
from afield_proto.transfer import Inbox, Outbox
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Lease
from afield_service.worker.allocator import Allocator
from afield_service.worker.exchange import CLIENT, Exchange
from afield_service.worker.executor import Executor
from afield_service.worker.scopes import Scopes
from afield_service.worker.store import Store

_log = logging.getLogger("afield.worker")
# A client stays within its window by itself, but for its last batch.
_QUEUED_BYTES = limits.QUEUED_WEIGHT // limits.BATCH_BYTE_WEIGHT + 2 * limits.MESSAGE_BYTES


class HostedContext:
    def __init__(
        self,
        lease: Lease,
        worker_name: str,
        memory: Allocator,
        dial_peer: Callable[[int, Pipe], AfieldError | None],
    ) -> None:
        self.lease = lease
        self.ending: AfieldError | None = None
        self.store = Store()
        self._memory = memory
        self._exchange = Exchange(dial_peer)
        self.scopes = Scopes(self._exchange.wake, self._exchange.to_client.post)
        self._executor = Executor(worker_name, self.store, self.scopes, self._exchange, memory)
        self._batches: queue.SimpleQueue[tuple[pb.Batch, int] | None] = queue.SimpleQueue()
        self._arrived_bytes = 0
        self._finished_bytes = 0
        self._pipes: dict[int, Pipe] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._execute, name="afield-executor", daemon=True).start()

    def serve(self, hello: pb.Hello, first: bytes, frames: Iterator[bytes]) -> Iterator[bytes]:
        """Carry one epoch of the stream from the client or from a peer."""
        pipe = self._pipe_from(hello)
        if (epoch := pipe.answer(first)) is not None:
            reader = threading.Thread(target=self._listen, args=(pipe, epoch, frames), daemon=True)
            reader.start()
            yield from pipe.outgoing(epoch)
        if self.ending:
            raise type(self.ending)(*self.ending.args)

    def end(self, why: AfieldError) -> None:
        """Stop its work and free its tensors."""
        with self._lock:
            if self.ending:
                return
            self.ending = type(why)(*why.args)
        for pipe in self._pipes.values():
            pipe.close()
        self._exchange.close()
        self.scopes.cancel_all(CancelledError("the context has ended"))
        self._batches.put(None)

    def _pipe_from(self, hello: pb.Hello) -> Pipe:
        with self._lock:
            if self.ending:
                raise type(self.ending)(*self.ending.args)
            if hello.peer not in self._pipes:
                if hello.resume:
                    raise ContextLostError("the worker has dropped the context: its lease expired")
                is_client = hello.peer == CLIENT
                on_parcel = self._take_from_client if is_client else lambda parcel: None
                self._pipes[hello.peer] = Pipe(
                    self._exchange.to_client if is_client else Outbox(),
                    Inbox(on_parcel, self._exchange.arrive, self._memory.empty),
                )
            return self._pipes[hello.peer]

    def _listen(self, pipe: Pipe, epoch: int, frames: Iterator[bytes]) -> None:
        try:
            pipe.deliver(epoch, frames)
        except grpc.RpcError:
            pass
        except Exception as error:
            self._fail(error)
        finally:
            pipe.hang_up(epoch)

    def _take_from_client(self, parcel: pb.Parcel) -> None:
        for scope in parcel.scopes:
            self.scopes.update(scope)
        for loss in parcel.losses:
            self._exchange.lose(loss.incarnation, loss.reason)
        for batch in parcel.batches:
            size = batch.ByteSize() + 1
            self._arrived_bytes += size
            if self._arrived_bytes - self._finished_bytes > _QUEUED_BYTES:
                raise ProtocolError("the client queued more work than a stream allows")
            self._batches.put((batch, size))

    def _execute(self) -> None:
        np.seterr(all="ignore")
        try:
            while not self.ending and (queued := self._batches.get()):
                self._executor.run(queued[0])
                self._finished_bytes += queued[1]
        except Exception as error:
            self._fail(error)
        finally:
            self.store.clear()

    def _fail(self, error: Exception) -> None:
        if not self.ending:
            is_expected = isinstance(error, AfieldError)
            _log.warning(
                "context %016x: %s", self.lease.context_id, error, exc_info=not is_expected
            )
            self.end(ProtocolError(f"the worker ended the stream: {error}"))
