"""How a context's arrays leave a worker and arrive at it."""

import queue
import threading
from collections.abc import Callable

from afield_core.errors import AfieldError, ContextLostError, WorkerLostError
from afield_core.failure import Failure
from afield_proto import limits
from afield_proto.pipe import Pipe
from afield_proto.transfer import Outbox, Outcome, write_payload
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.scopes import Scope

CLIENT = 0
_BACKLOG_BYTES = 8 * limits.MiB


class Exchange:
    """Only the context's executor waits in here. Any thread may bring what it waits for."""

    def __init__(self, dial_peer: Callable[[int, Pipe], AfieldError | None]) -> None:
        self._dial_peer = dial_peer
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._arrived: dict[int, Outcome] = {}
        self._unwanted: set[int] = set()
        self._lost: dict[int, Failure] = {}
        self._peer_pipes: dict[int, Pipe] = {}
        self._outboxes: dict[int, Outbox] = {}
        self.to_client = self._new_outbox(CLIENT)
        self.is_closed = False

    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def arrive(self, transfer_id: int, outcome: Outcome) -> None:
        with self._lock:
            if transfer_id in self._unwanted:
                self._unwanted.remove(transfer_id)
            elif not self.is_closed:
                self._arrived[transfer_id] = outcome
        self.wake()

    def lose(self, peer: int, reason: str) -> None:
        """Nothing more comes from this peer, and nothing more goes to it."""
        self._lost.setdefault(peer, Failure.of(WorkerLostError(reason)))
        self._outboxes.pop(peer, None)
        if pipe := self._peer_pipes.pop(peer, None):
            pipe.close()
        self.wake()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._arrived.clear()
        for pipe in list(self._peer_pipes.values()):
            pipe.close()
        self.wake()

    def receive(self, transfer_id: int, peer: int, scope: Scope) -> Outcome | None:
        """The payload, or None if the scope is cancelled first."""
        self._wait(lambda: transfer_id in self._arrived or peer in self._lost or scope.reason)
        with self._lock:
            outcome = self._arrived.pop(transfer_id, None)
            if outcome is None and peer not in self._lost:
                self._unwanted.add(transfer_id)
        if scope.reason:
            return None
        return self._lost[peer] if outcome is None else outcome

    def answer(self, parcel: pb.Parcel) -> None:
        """Post to the client. One that stops reading holds up its own context and no other."""
        self._wait(lambda: self.to_client.backlog_bytes < _BACKLOG_BYTES)
        self.to_client.post(parcel)

    def send(self, payload_id: int, outcome: Outcome, peer: int, scope: Scope) -> None:
        """Returns once the value has been taken, so that later writes do not change it."""
        if peer in self._lost:
            return
        outbox = self._outboxes.get(peer) or self._open_route(peer)
        self._wait(
            lambda: outbox.backlog_bytes < _BACKLOG_BYTES or peer in self._lost or scope.reason
        )
        if scope.reason and not isinstance(outcome, Failure):
            outcome = Failure.of(scope.reason)
        parcel = pb.Parcel()
        bulk = write_payload(payload_id, outcome, parcel.payloads.add())
        if bulk is None:
            outbox.post(parcel)
            return
        finished = threading.Event()

        def finish() -> None:
            finished.set()
            self.wake()

        bulk.obstacle = lambda: Failure.of(scope.reason) if scope.reason else None
        bulk.on_finished = finish
        outbox.post(parcel, bulk)
        self._wait(lambda: finished.is_set() or peer in self._lost or scope.reason)

    def _wait(self, is_over: Callable[[], object]) -> None:
        while not is_over():
            if self.is_closed:
                raise ContextLostError("the context has ended")
            self._bell.get()

    def _new_outbox(self, peer: int) -> Outbox:
        outbox = self._outboxes[peer] = Outbox()
        outbox.on_taken = self.wake
        return outbox

    def _open_route(self, peer: int) -> Outbox:
        outbox = self._new_outbox(peer)
        pipe = self._peer_pipes[peer] = Pipe(outbox, lambda kind, body: None)
        if self.is_closed:
            pipe.close()

        def carry() -> None:
            if error := self._dial_peer(peer, pipe):
                self.lose(peer, str(error))
                self.to_client.post(
                    pb.Parcel(losses=[pb.Loss(incarnation=peer, reason=str(error))])
                )

        threading.Thread(target=carry, name="afield-peer", daemon=True).start()
        return outbox
