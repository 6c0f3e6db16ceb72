"""This worker's part of each named context: its kept tensors, its holders in turn, and its run."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from afield_core.errors import AfieldError, CancelledError, ContextLostError, ProtocolError
from afield_core.failure import Failure
from afield_core.ops.variables import Cell
from afield_core.spec import Array
from afield_proto.kept import Generations, among, removal_of
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.worker.context import WorkerContext
from afield_service.worker.execution.worker_runtime import WorkerRuntime
from afield_service.worker.runs.run import Run
from afield_service.worker.state.kept_tensors import KeptTensors
from afield_service.worker.stateful_ops.shared_variables import exported
from afield_service.worker.transfer.context_streams import DialPeer


@dataclass
class _Part:
    """What this worker has under one name."""

    kept: KeptTensors
    # Of the latest holder to have come here.
    holder_generation: int = 0
    # Those that have not finished, oldest first. Only the last may have a client.
    contexts: list[WorkerContext] = field(default_factory=list)
    run: Run | None = None

    @property
    def generation(self) -> int:
        return max(self.holder_generation, self.run.generation if self.run else 0)

    def value_of(self, tensor_id: int) -> Array | None:
        """None for one that has failed, or is gone."""
        try:
            outcome = self.kept.account.store.read(tensor_id)
        except ProtocolError:
            return None
        if isinstance(outcome, Failure):
            return None
        if type(cell := outcome.base) is Cell:
            return None if cell.is_deleted else cell.value
        return outcome


class NamedContexts:
    """The table of names, which outlive their contexts for as long as they keep a tensor or a run.

    afield-call, afield-stream, afield-registration and each executor and run, as it finishes, use
    it under `_lock`. That is never held while a context is dropped.
    """

    def __init__(
        self,
        runtime: WorkerRuntime,
        drop: Callable[[int, AfieldError], None],
        on_finished: Callable[[WorkerContext], None],
    ) -> None:
        self._runtime, self._drop, self._on_finished = runtime, drop, on_finished
        self._parts: dict[str, _Part] = {}
        self._lock = threading.RLock()
        # A name may change hands without a context here, and a restarted coordinator must know.
        self.fences = Generations()
        # Is told a name once, however often it changes before its `report`.
        self.on_change: Callable[[str], None] = lambda _: None
        self._unreported: set[str] = set()
        # So that a report is queued by the time that any caller of `note_change` goes on.
        self._telling = threading.Lock()

    def open(self, lease: pb.Lease, dial_peer: DialPeer) -> WorkerContext:
        with self._lock:
            latest = self._parts[lease.name].holder_generation if lease.name in self._parts else 0
            if lease.generation <= latest or lease.generation < self.fences.get(lease.name, 0):
                raise ContextLostError(
                    f"context {lease.name!r} has been taken over by another client. Connect again."
                )
            part = self._part(lease.name)
            predecessor = part.contexts[-1] if part.contexts else None
            if predecessor:
                # The coordinator has seen to that, unless this worker was out of its reach.
                predecessor.dismiss_client(ContextLostError("another client has taken its name"))
            finish = functools.partial(self._finish, part)
            context = WorkerContext(lease, self._runtime, dial_peer, part.kept, predecessor, finish)
            part.holder_generation = lease.generation
            part.contexts.append(context)
        self.note_change(lease.name)
        return context

    def obey(self, order: pb.NameOrder) -> pb.NamedContext:
        action = order.action
        if action in (pb.NameOrder.FENCE, pb.NameOrder.DISCARD):
            with self._lock:
                self.fences.note(order.name, order.generation)
        if action == pb.NameOrder.DISCARD:
            return self._discard(order.name, order.generation, ContextLostError(order.reason))
        part = self._parts.get(order.name)
        if part and action == pb.NameOrder.FENCE:
            for context in part.contexts.copy():
                if context.lease.generation < order.generation:
                    self._drop(context.lease.context_id, ContextLostError(order.reason))
        elif part and action == pb.NameOrder.UNKEEP:
            with self._lock:
                if order.generation >= self.fences.get(order.name, 0):
                    removed = among(part.kept.entries, order.tensors)
                    part.kept.change(map(removal_of, removed))
                    self._free_if_done(order.name, part)
        elif part and action == pb.NameOrder.CANCEL and order.run:
            # Its script is given the time to keep what it has, and then cancels the rest.
            if (run := part.run) and run.id == order.run:
                (run.kill if order.kills else run.cancel)(order.reason)
        elif part and action != pb.NameOrder.LOOK:
            for context in part.contexts.copy():
                if action == pb.NameOrder.CANCEL or context.dismissal:
                    context.scopes.cancel_all(CancelledError(order.reason))
        return self._describe(order.name)

    def discard_all(self, why: AfieldError) -> None:
        for name in self._parts.copy():
            self._discard(name, math.inf, why)

    def end_runs(self, timeout_s: float) -> None:
        """Before the worker exits, so that they leave no child and no folder behind."""
        runs = [part.run for part in self._parts.copy().values() if part.run]
        for run in runs:
            run.kill("its worker was shut down")
        for run in runs:
            run.has_ended.wait(timeout_s / len(runs))

    def start_run(self, request: pb.RunRequest) -> pb.Run:
        name = request.run.name
        run = Run(request, self._runtime.settings, functools.partial(self._note_end, name))
        with self._lock:
            part = self._part(name)
            earlier, part.run = part.run, run
        if earlier:
            earlier.kill("another run has taken its name")
        run.watch()
        self.note_change(name)
        return run.describe()

    def read_run(self, query: pb.RunQuery) -> pb.RunOutput:
        part = self._parts.get(query.name)
        run = part.run if part else None
        if run is None or run.id != query.run:
            raise ContextLostError(
                f"the run {query.name!r} is gone: it was closed, or another has taken its name"
            )
        return run.read(query)

    def export(self, wanted: pb.NamedContext) -> Iterator[pb.Values]:
        """It ends early if a tensor is no longer there to be read."""
        part = self._parts.get(wanted.name)
        for entry in wanted.tensors:
            value = part.value_of(entry.id) if part and not part.contexts else None
            if value is None:
                return
            yield from exported(value)

    def statuses(self) -> list[pb.NamedContext]:
        described = []
        for name, part in self._parts.copy().items():
            described.append(status := self._describe(name))
            if not status.is_held:
                status.usage.CopyFrom(part.kept.account.store.usage())
        return described

    def note_change(self, name: str) -> None:
        with self._telling:
            if name not in self._unreported:
                self._unreported.add(name)
                self.on_change(name)

    def report(self, name: str) -> pb.NamedContext:
        self._unreported.discard(name)
        return self._describe(name)

    def report_anew(self) -> list[pb.NamedContext]:
        """For a new registration. The tensors follow name by name, since a message has a limit."""
        self._unreported.clear()
        described = [self._describe(name) for name in self._parts.copy()]
        for each in described:
            del each.tensors[:]
            self.note_change(each.name)
        return described

    def _describe(self, name: str) -> pb.NamedContext:
        with self._lock:
            if (part := self._parts.get(name)) is None:
                return pb.NamedContext(name=name)
            described = pb.NamedContext(
                name=name,
                generation=part.generation,
                is_held=any(not each.dismissal for each in part.contexts),
                is_busy=any(each.dismissal for each in part.contexts),
                tensors=part.kept.entries,
                run=part.run.describe() if part.run else None,
            )
            for entry in () if part.contexts else described.tensors:
                entry.has_failed = part.value_of(entry.id) is None
            return described

    def _part(self, name: str) -> _Part:
        if name not in self._parts:
            tell = functools.partial(self.note_change, name)
            self._parts[name] = _Part(KeptTensors(name, self._runtime.memory, tell))
        return self._parts[name]

    def _discard(self, name: str, before: float, why: AfieldError) -> pb.NamedContext:
        """Gives what there was."""
        with self._lock:
            described, part = self._describe(name), self._parts.get(name)
            if part is None or part.generation >= before:
                return described
            del self._parts[name]
            contexts = part.contexts.copy()
            self._free_if_done(name, part)
        if part.run:
            part.run.kill(str(why))
        for context in contexts:
            context.end(why)
            self._drop(context.lease.context_id, why)
        for context in contexts:
            context.until_freed()
        return described

    def _finish(self, part: _Part, context: WorkerContext) -> None:
        with self._lock:
            part.contexts.remove(context)
            self._free_if_done(context.lease.name, part)
        self._on_finished(context)

    def _note_end(self, name: str, run: Run) -> None:
        with self._lock:
            if (part := self._parts.get(name)) and part.run is run:
                part.run = None if run.is_forgotten else run
                self._free_if_done(name, part)

    def _free_if_done(self, name: str, part: _Part) -> None:
        is_listed = self._parts.get(name) is part
        if not part.contexts:
            part.kept.account.store.keep_only(part.kept.ids if is_listed else set())
        if not (part.contexts or (is_listed and (part.kept or part.run))):
            if is_listed:
                del self._parts[name]
            part.kept.account.close()
        self.note_change(name)
