"""A context's streams on one worker, by which its arrays leave and arrive."""

import functools
import math
import queue
import threading
from collections.abc import Callable

from afield_core.errors import (
    AfieldError,
    CancelledError,
    ContextLostError,
    ProtocolError,
    ResourceExhaustedError,
    WorkerLostError,
)
from afield_core.failure import Failure
from afield_core.spec import Array, Spec
from afield_proto import limits
from afield_proto.encoding.bodies import Batch
from afield_proto.encoding.codec import Outcome
from afield_proto.stream.outbox import write_payload
from afield_proto.transports.stream_driver import StreamDriver
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Lease
from afield_service.worker.state.memory import Account
from afield_service.worker.state.scopes import Scope
from afield_service.worker.transfer.stream_end import StreamEnd

DialPeer = Callable[[int, StreamDriver], AfieldError | None]

CLIENT = 0
_RELEASES_DUE_S = 2.0
_ARRIVAL_OVERHEAD_BYTES = 512


class ContextStreams:
    """A context's streams to its client and to other workers, and the arrays that have arrived.

    afield-stream and afield-peer threads bring arrays and losses, under `_lock`. afield-executor
    sends and receives, and is the only thread that calls `wait`. Any thread may `wake` it.
    """

    def __init__(
        self,
        lease: Lease,
        account: Account,
        dial_peer: DialPeer,
        on_client_envelope: Callable[[pb.Envelope], None],
        on_batch: Callable[[Batch], None],
    ) -> None:
        self._account, self._dial_peer, self.may_share = account, dial_peer, lease.shared_memory
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.Condition()
        self._arrived: dict[int, Outcome] = {}
        # Of the arrays that wait for their RECEIVE. A client's window keeps both far below a bound.
        self._arrived_bytes = {"small": 0, "large": 0}
        self._most_small_bytes = 4 * lease.limits.queued_bytes + 64 * limits.MiB
        self._awaited = 0
        self._unwanted: set[int] = set()
        self._lost: dict[int, Failure] = {}
        self.is_closed = False
        self.client = StreamEnd(self, self._give_receipts, on_client_envelope, on_batch)
        self._outgoing = {CLIENT: self.client}
        self._incoming = {CLIENT: self.client}
        self.client.sharing.offer()

    @property
    def progress(self) -> tuple[int, int]:
        """That of the largest array that is coming in chunks."""
        streams = list(self._incoming.values())
        return max((stream.inbox.progress for stream in streams), key=lambda each: each[1])

    @property
    def has_sent_to_peers(self) -> bool:
        return len(self._outgoing) > 1

    def moving(self) -> list[tuple[int, StreamDriver]]:
        """The client and the peers with which data is moving."""
        streams = [*self._outgoing.copy().items(), *self._incoming.copy().items()]
        return [
            (peer, stream.driver) for peer, stream in streams if stream.driver.silent_s < math.inf
        ]

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def wait(self, is_over: Callable[[], object]) -> None:
        while not is_over():
            if self.is_closed:
                raise ContextLostError("the context has ended")
            self._wakeups.get()

    def stream_from(self, peer: int) -> StreamEnd:
        with self._lock:
            if peer in self._lost and peer != CLIENT:
                raise WorkerLostError("the worker has given its peer up")
            if peer not in self._incoming:
                limits.require_room(self._incoming, limits.PEERS, "peers")
                self._incoming[peer] = StreamEnd(self, functools.partial(self._take_farewell, peer))
            stream = self._incoming[peer]
        if self.is_closed:
            stream.close()
        return stream

    def allocate(self, transfer_id: int, spec: Spec) -> Array:
        """Room for a payload that is on its way. It is charged when its RECEIVE runs."""
        account = self._account
        if spec.nbytes > limits.INLINE_BYTES and account.refusal(spec.nbytes):
            # Releases that make the room may still be queued. The wait is bounded because this
            # thread also brings the acknowledgements that the executor may be waiting for.
            with self._lock:
                is_due = spec.nbytes > account.limit or self._lock.wait_for(
                    lambda: self._awaited == transfer_id or self.is_closed or CLIENT in self._lost,
                    _RELEASES_DUE_S,
                )
            if is_due:
                account.require(spec.nbytes)
        return account.empty(spec)

    def arrive(self, transfer_id: int, outcome: Outcome) -> None:
        with self._lock:
            if transfer_id in self._unwanted:
                self._unwanted.remove(transfer_id)
            elif not self.is_closed:
                self._hold(transfer_id, outcome)
        self.wake()

    def lose(self, peer: int, reason: str) -> None:
        """Nothing more comes from this peer, and nothing more goes to it."""
        if peer != CLIENT:
            with self._lock:
                limits.require_room(self._lost, limits.PEERS, "lost peers")
                self._lost.setdefault(peer, Failure.of(WorkerLostError(reason)))
                streams = self._outgoing.pop(peer, None), self._incoming.pop(peer, None)
            for stream in filter(None, streams):
                stream.close()
            self.wake()

    def lose_client(self) -> None:
        """Returns once nothing more can come from it. The streams to peers go on."""
        why = ContextLostError("the client was gone before it had sent this array")
        with self._lock:
            self._lost[CLIENT] = Failure.of(why)
            self._lock.notify_all()
        self.client.close()
        self.client.driver.until_delivered()
        self.wake()

    def take_leave(self) -> None:
        """For a context without a client: wait until its peers have all that it has sent."""
        for peer, stream in self._outgoing.copy().items():
            if peer != CLIENT:
                stream.post(pb.Envelope(farewells=[True]))
        self.wait(lambda: self._outgoing.copy().keys() <= self._lost.keys())

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._arrived.clear()
            self._lock.notify_all()
        for stream in [*self._outgoing.values(), *self._incoming.values()]:
            stream.close()
        self.wake()

    def receive(
        self, transfer_id: int, peer: int, stop_reason: Callable[[], CancelledError | None]
    ) -> Outcome:
        with self._lock:
            self._awaited = transfer_id
            self._lock.notify_all()

        def is_over() -> object:
            if transfer_id in self._arrived or peer in self._lost:
                return True
            if CLIENT in self._lost and peer not in self._outgoing:
                # No client tells of a loss now. This stream fails if the peer dies, or is done.
                self._open_stream(peer)
            return stop_reason()

        self.wait(is_over)
        with self._lock:
            outcome = self._arrived.pop(transfer_id, None)
            if outcome is not None:
                size, nbytes = _weigh(outcome)
                self._arrived_bytes[size] -= nbytes
            elif peer not in self._lost:
                limits.require_room(self._unwanted, limits.TABLE_ENTRIES, "cancelled transfers")
                self._unwanted.add(transfer_id)
        if reason := stop_reason():
            return Failure.of(reason)
        if outcome is None:
            return self._lost.get(peer) or Failure.of(CancelledError("the transfer was cancelled"))
        return outcome

    def answer(self, envelope: pb.Envelope) -> None:
        """Post to the client. One that stops reading holds up its own context and no other."""
        self.wait(lambda: self.client.has_room)
        self.client.post(envelope)

    def send(self, payload_id: int, outcome: Outcome, peer: int, scope: Scope) -> None:
        """Returns once the value has been taken, so that later writes do not change it."""
        if peer in self._lost:
            return
        stream = self._outgoing.get(peer) or self._open_stream(peer)
        if not stream.has_room_for_arrays:
            self.wait(lambda: stream.has_room_for_arrays or peer in self._lost or scope.reason)
        if not isinstance(outcome, Failure):
            if outcome.nbytes > limits.INLINE_BYTES and self._lend(
                payload_id, outcome, peer, scope
            ):
                return
            if scope.reason:
                outcome = Failure.of(scope.reason)
            elif stream.post_if_small(payload_id, outcome):
                return
            elif outcome.nbytes > self._account.limit:
                # A broadcast, which would have to be written out first.
                self._account.require(outcome.nbytes)
        envelope = pb.Envelope()
        bulk = write_payload(payload_id, outcome, envelope.payloads.add())
        if bulk is None:
            stream.post(envelope)
            return
        finished = threading.Event()

        def finish() -> None:
            finished.set()
            self.wake()

        bulk.cancel_check = lambda: Failure.of(scope.reason) if scope.reason else None
        bulk.on_finished = finish
        stream.post(envelope, bulk)
        self.wait(lambda: finished.is_set() or peer in self._lost or scope.reason)

    def _give_receipts(self, envelope: pb.Envelope) -> None:
        if envelope.receipts:
            self.client.post(pb.Envelope(answers=[{"request": x} for x in envelope.receipts]))

    def _take_farewell(self, peer: int, envelope: pb.Envelope) -> None:
        if envelope.farewells:
            self.lose(peer, "the client was gone before it had issued all of this copy")

    def _hold(self, transfer_id: int, outcome: Outcome) -> None:
        held = self._arrived_bytes
        if transfer_id in self._arrived or held["small"] > self._most_small_bytes:
            raise ProtocolError("arrays keep arriving that no instruction receives")
        if held["large"] > self._account.limit and _weigh(outcome)[0] == "large":
            why = "the arrays that wait to be received pass the memory limit. Send fewer at once."
            outcome = Failure.of(ResourceExhaustedError(why))
        size, nbytes = _weigh(outcome)
        held[size] += nbytes
        self._arrived[transfer_id] = outcome

    def _lend(self, payload_id: int, array: Array, peer: int, scope: Scope) -> bool:
        """Send through shared memory, if that is open to both ends and fits the limit."""
        if not (stream := self._outgoing.get(peer)):
            return False
        sharing = stream.sharing
        self.wait(lambda: sharing.can_lend is not None or scope.reason)
        # What a peer has borrowed counts against its own limit.
        lent = sharing.lent_sizes if peer == CLIENT else []
        if (
            not sharing.can_lend
            or len(lent) >= limits.LENT_TO_CLIENT
            or self._account.refusal(array.nbytes + sum(lent))
        ):
            return False
        try:
            payload = sharing.lend(payload_id, array, scope.check)
        except CancelledError:
            return False
        if payload:
            stream.post(pb.Envelope(payloads=[payload]))
        return payload is not None

    def _open_stream(self, peer: int) -> StreamEnd:
        limits.require_room(self._outgoing, limits.PEERS, "peers")
        stream = self._outgoing[peer] = StreamEnd(self)
        stream.sharing.offer()
        if self.is_closed or peer in self._lost:
            stream.close()

        def carry() -> None:
            if error := self._dial_peer(peer, stream.driver):
                self.lose(peer, str(error))
                loss = pb.Loss(incarnation=peer, reason=str(error))
                self.client.post(pb.Envelope(losses=[loss]))

        threading.Thread(target=carry, name="afield-peer", daemon=True).start()
        return stream


def _weigh(outcome: Outcome) -> tuple[str, int]:
    if isinstance(outcome, Failure):
        return "small", _ARRIVAL_OVERHEAD_BYTES + len(outcome.message)
    size = "large" if outcome.nbytes > limits.INLINE_BYTES else "small"
    return size, _ARRIVAL_OVERHEAD_BYTES + outcome.nbytes
