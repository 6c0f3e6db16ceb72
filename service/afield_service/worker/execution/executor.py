"""Reads one context's instructions and runs them in order."""

import contextvars
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from afield_core.errors import ProtocolError
from afield_core.op import Op
from afield_proto.encoding.bodies import Batch
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Limits
from afield_service.backends.device import HOST
from afield_service.worker.execution import decoder
from afield_service.worker.execution.batch_queue import BatchQueue
from afield_service.worker.execution.chain import Chain
from afield_service.worker.execution.failed_writes import FailedWrites
from afield_service.worker.execution.failure_reporter import FailureReporter
from afield_service.worker.execution.function_calls import FunctionCalls
from afield_service.worker.execution.op_runner import OpRunner
from afield_service.worker.execution.quick import QuickOps
from afield_service.worker.execution.requests import Requests
from afield_service.worker.execution.run_state import RunState
from afield_service.worker.execution.transfers import Transfers
from afield_service.worker.execution.worker_runtime import WorkerRuntime
from afield_service.worker.ops.definition import Definition

# How long a held-back chain waits for the releases and ops that may follow it.
_CHAIN_LINGER_S = 0.001
# The instructions that are searched for them, and the least cost of a chain that pays for that.
_LOOK_AHEAD, _WORTH_A_LOOK_NS = 256, 1e7
_SITE_LIMIT = 400
_TRANSFERS = pb.SEND, pb.RECEIVE, pb.RECEIVE_ON
# They touch no tensor.
_NOTES = pb.DEFINE, pb.AT, pb.OVERTAKE
# These two bound how long a batch may keep the thread that takes its stream's frames.
_SHORT_BATCH_BYTES = 2048
_SHORT_OP_NS = 100_000
_QUESTION_WORDS: dict[int, int] = {n: decoder.WORDS[n] for n in (pb.READ, pb.DESCRIBE, pb.WAIT)}


class Executor:
    """Takes one context's batches, and hands each instruction to the part that runs it.

    afield-executor runs them in `serve`, and afield-stream runs short ones in `take`, each under
    `_lock`. `activity` and `unfinished` take no lock, so they answer while a kernel runs.
    """

    def __init__(
        self,
        runtime: WorkerRuntime,
        state: RunState,
        batches: BatchQueue,
        stateful_kernels: Mapping[Op, Callable[..., Any]],
        limits: Limits,
    ) -> None:
        self._runtime, self._state, self._store = runtime, state, state.store
        self._streams, self._batches, self._limits = state.streams, batches, limits
        self._counters, self._timeline = state.counters, state.timeline
        reporter = FailureReporter(state, runtime.name)
        failed_writes = FailedWrites(state, reporter)
        self._runner = OpRunner(runtime, state, reporter, failed_writes, stateful_kernels)
        self._quick = QuickOps(state, batches.abandoned, self._runner.kernel_thread, failed_writes)
        self._calls = FunctionCalls(
            state, failed_writes, runtime.define, self._run_function, self._runner, self._quick
        )
        self._transfers = Transfers(runtime, state, reporter, limits.rank)
        self._requests = Requests(state, self._transfers)

        self._definitions: dict[int, Definition] = {}
        self._batch = Batch(b"", None, 0)
        # The running batch, and a word before which all of its instructions have been taken up.
        self._position = self._batch, 0
        self._lock = threading.Lock()
        # Not before `serve`: an earlier context of the same name may still be using the store.
        self._may_run_short = False
        # A short op might have to wait for one of these, inside BLAS.
        self._kernels_running = runtime.running
        self._chain: Chain | None = None
        self._running_chain: Chain | None = None
        self.arrived_words = 0
        # NumPy keeps its error settings in a context, and afield-stream's are not ours.
        self._quietly = contextvars.Context().run
        self._quietly(np.seterr, all="ignore")
        self._controls: dict[int, Callable[..., None]] = {
            pb.DEFINE: self._define,
            pb.ENTER: state.enter_scope,
            pb.RETIRE: state.scopes.retire,
            pb.RAISED: self._store.note_raised,
            pb.RECORD: self._timeline.switch,
            pb.AT: self._note_site,
            pb.ALIAS: self._store.alias,
            pb.SETTLE: self._store.settle,
            pb.JOINT: failed_writes.note_share,
            pb.OVERTAKE: self._let_overtake,
            pb.SEND: self._transfers.send,
            pb.RECEIVE: self._transfers.receive,
            pb.RECEIVE_ON: self._transfers.receive,
            pb.READ: self._requests.read,
            pb.SYNC: self._requests.sync,
            pb.WAIT: self._requests.wait,
            pb.CHECK: self._requests.check,
            pb.DESCRIBE: self._requests.describe,
            pb.AUDIT: self._requests.audit,
            pb.MEASURE: self._requests.measure,
            pb.COLLECT: self._requests.collect,
        }

    def serve(self) -> None:
        """Returns when the context has ended, or has run the last batch that it will get."""
        batches, timeline = self._batches, self._timeline
        self._may_run_short = self._runtime.devices == [HOST]
        while not self._streams.is_closed:
            if batches.is_closed and batches.is_empty and not self._chain:
                return
            timeline.begin()
            batch = batches.next(_CHAIN_LINGER_S if self._chain else None)
            if timeline.is_on:
                timeline.add_idle()
            with self._lock:
                if batch is None:
                    self._run_chain()
                else:
                    self._run(batch)
                    batches.finish(self._definitions)
            # A stopped kernel has yet to see why, which must stay on record until then.
            if batches.abandoned and not (self._chain or self._runner.kernel_thread.is_running):
                batches.forget_abandoned()

    def take(self, batch: Batch) -> None:
        """Queue a batch that has arrived. It never waits.

        If the worker is idle, the calling thread first runs as much of a short batch as the hot
        loop takes. Waking the executor would cost a round trip more than the ops do.
        """
        self.arrived_words += len(batch.packed)
        is_short = batch.nbytes <= _SHORT_BATCH_BYTES and self._may_run_short
        if is_short and not self._kernels_running and self._lock.acquire(blocking=False):
            try:
                if self._batches.is_empty and not (self._chain or self._timeline.is_on):
                    words = batch.packed.tolist()
                    done = self._quietly(self._run_short, words, batch.constants())
                    self._batches.note_work()
                    if done == len(words):
                        return
                    batch.packed = batch.packed[done:]
            finally:
                self._lock.release()
        self._batches.add(batch)

    def _run_short(self, words: list[int], constants: list[Any]) -> int:
        at, end = 0, len(words)
        while (at := self._quick.run(words, at, self._definitions, constants, _SHORT_OP_NS)) < end:
            following = at + _QUESTION_WORDS.get(words[at], end + 1)
            if following > end or not self._requests.answer_at_once(*words[at:following]):
                break
            if (at := following) == end:
                break
        return at

    def activity(self) -> pb.Activity:
        """Any thread may ask."""
        activity = pb.Activity(ops=self._counters.ops, busy=self._batches.is_busy)
        activity.arrived_bytes, activity.arriving_bytes = self._streams.progress
        if running := self._runner.running:
            activity.op, activity.site = running[0].op.name, running[0].site[:_SITE_LIMIT]
            activity.busy, activity.running_s = True, time.monotonic() - running[1]
        elif transfer := self._transfers.running:
            activity.op, activity.site = transfer[0], transfer[1][:_SITE_LIMIT]
            activity.running_s = time.monotonic() - transfer[2]
        elif activity.busy and self._quick.latest:
            activity.site = self._quick.latest.site[:_SITE_LIMIT]
        return activity

    @property
    def last_wait(self) -> int:
        return self._requests.last_wait

    @property
    def running_op(self) -> Definition | None:
        return running[0] if (running := self._runner.running) else None

    def unfinished(self) -> Iterator[decoder.Instruction]:
        """The instructions as they stand when this is called. Any thread may ask."""
        queued = self._batches.instructions(*self._position)
        # The ops of a traced function have ids of their own, and its call stands for them.
        chain = None if self._state.call else self._chain or self._running_chain
        return itertools.chain(chain.instructions() if chain else (), queued)

    def clear(self) -> None:
        self._chain = self._running_chain = None

    def _run(self, batch: Batch) -> None:
        self._batch, self._position = batch, (batch, 0)
        if batch.definitions:
            # The queue keeps the table as it was where this batch starts.
            self._definitions = self._definitions.copy()
        self._run_words(batch.packed.tolist(), batch.constants())

    def _run_function(
        self, words: list[int], definitions: dict[int, Definition], constants: list[Any]
    ) -> None:
        outer, self._definitions = self._definitions, definitions
        self._run_words(words, constants)
        self._run_chain()
        self._definitions = outer

    def _run_words(self, words: list[int], constants: list[Any]) -> None:
        at = 0
        while at < len(words):
            if self._chain:
                at = self._chain.take(words, at, self._definitions, constants)
            elif not self._timeline.is_on:
                loop = self._quick.skip if self._state.scope.reason else self._quick.run
                at = loop(words, at, self._definitions, constants)
            if at < len(words):
                if not self._state.call:
                    self._position = self._batch, at
                at = self._run_one(words, at, constants)

    def _run_one(self, words: list[int], at: int, constants: list[Any]) -> int:
        word, chain = words[at], self._chain
        if word < 0:
            self._store.release(-word)
            return at + 1
        definition = self._definitions.get(word)
        if definition and definition.is_fusable and not (chain or self._state.scope.reason):
            begun = Chain(self._state, definition)
            following = begun.take(words, at, self._definitions, constants)
            if begun.steps:
                self._chain = begun
                return following
        following = decoder.end_of(words, at, definition)
        arguments = words[at + 1 : following]
        if chain and not self._passes(chain, word, definition, arguments):
            self._look_for_releases(chain)
            self._run_chain()
            return at
        if not definition:
            self._controls[word](*arguments)
        elif chain or self._timeline.is_on or definition.is_quick:
            self._run_alone(definition, words[at:following], constants)
        else:
            self._run_op(definition, arguments, constants)
        return following

    def _passes(
        self, chain: Chain, word: int, definition: Definition | None, arguments: list[int]
    ) -> bool:
        """Whether an instruction runs ahead of the chain."""
        if definition:
            return chain.lets_pass(definition, arguments)
        if word in _TRANSFERS:
            return chain.lets_overtake(arguments[1] if word == pb.SEND else 0)
        # A write that is held still needs its own share.
        return word in _NOTES or (word == pb.JOINT and not chain.write)

    def _let_overtake(self) -> None:
        if self._chain:
            self._chain.is_overtaken = self._chain.is_of_a_piece = True

    def _look_for_releases(self, chain: Chain) -> None:
        """An op on a spread tensor queues all its parts before the program drops its operands."""
        if chain.is_of_a_piece and chain.is_ended and chain.cost_ns > _WORTH_A_LOOK_NS:
            for pause_s in (0, _CHAIN_LINGER_S):
                time.sleep(pause_s)
                queued = self._batches.instructions(*self._position, has_all_uses=True)
                if chain.foresee_releases(itertools.islice(queued, _LOOK_AHEAD)):
                    break

    def _run_alone(self, definition: Definition, words: list[int], constants: list[Any]) -> None:
        """Offer an op to the hot loop: the runner's checks would be most of a quick one's time."""
        self._timeline.begin()
        if not self._quick.run(words, 0, self._definitions, constants):
            self._run_op(definition, words[1:], constants)
        elif self._timeline.is_on:
            self._timeline.add_op(definition, words[1:])

    def _run_op(self, definition: Definition, arguments: list[int], constants: list[Any]) -> None:
        self._quick.latest = definition
        if error := self._quick.take_error():
            arguments, _ = decoder.with_constants(definition, arguments, constants)
            self._runner.fail_write(definition, arguments, error)
            self._counters.ops += 1
            return
        if definition.is_call:
            self._calls.run(definition, arguments)
            return
        self._timeline.begin()
        self._runner.run(definition, arguments, constants)
        self._counters.ops += 1
        if self._timeline.is_on:
            self._timeline.add_op(definition, arguments)

    def _run_chain(self) -> None:
        if chain := self._chain:
            self._running_chain, self._chain = chain, None
            self._quick.latest = chain.latest
            self._timeline.begin()
            self._runner.run_chain(chain)
            self._running_chain = None
            self._counters.ops += len(chain.steps)
            chain.first.note_chain(chain.cost_ns)
            if self._timeline.is_on:
                self._timeline.add_chain(chain.definitions, chain.results.keys() - chain.released)

    def _define(self, slot: int, index: int) -> None:
        if not 0 <= slot - pb.FIRST_SLOT < self._limits.definitions:
            raise ProtocolError(f"there is no slot {slot}")
        if not 0 <= index < len(self._batch.definitions):
            raise ProtocolError(f"the batch has no definition {index}")
        self._definitions[slot] = self._runtime.define(self._batch.definitions[index])

    def _note_site(self, index: int) -> None:
        if not 0 <= index < len(self._batch.sites):
            raise ProtocolError(f"the batch has no site {index}")
        self._transfers.note_site(self._batch.sites[index])
