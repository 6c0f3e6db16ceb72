"""Runs the ops that the executor's hot loop leaves: large, failing or cancelled ones."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from afield_core.errors import ContextLostError, ProtocolError
from afield_core.failure import Failure
from afield_core.op import Effect, Op
from afield_core.ops.layout import LAYOUT, SHARES_MEMORY
from afield_core.spec import Array
from afield_service.backends.device import HOST, Device
from afield_service.backends.resident import Resident
from afield_service.worker.execution import decoder
from afield_service.worker.execution.chain import Chain
from afield_service.worker.execution.failed_writes import TENSOR, FailedWrites
from afield_service.worker.execution.failure_reporter import FailureReporter
from afield_service.worker.execution.kernel_thread import KernelThread
from afield_service.worker.execution.run_state import RunState
from afield_service.worker.execution.worker_runtime import WorkerRuntime
from afield_service.worker.kernels import strategy
from afield_service.worker.kernels.fusion import HalfDone
from afield_service.worker.ops.allocation import predict_bytes
from afield_service.worker.ops.crew import Crew
from afield_service.worker.ops.definition import UNCHECKED_BYTES, Definition, large_bytes
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.state.memory import TENSOR_OVERHEAD_BYTES
from afield_service.worker.state.store import held_bytes, storage_of

# The elements in a block of a reduction or of an index. With fewer, threads would spend their time
# handing the GIL to each other.
_BLOCK_SIZE = 2**17


class OpRunner:
    """Runs one op, or one fused chain, with the checks for failures, cancels and memory.

    It runs on afield-executor. Other threads read `running`, which is one look into a dict.
    """

    def __init__(
        self,
        runtime: WorkerRuntime,
        state: RunState,
        reporter: FailureReporter,
        failed_writes: FailedWrites,
        stateful_kernels: Mapping[Op, Callable[..., Any]],
    ) -> None:
        self._runtime, self._state, self._streams = runtime, state, state.streams
        self._store, self._account = state.store, state.account
        self._reporter, self._failed_writes = reporter, failed_writes
        self._stateful_kernels = stateful_kernels
        self.kernel_thread = KernelThread(state, reporter)
        self._crew = Crew()
        # Of the views that chains have taken.
        self._uncounted_bytes = 0
        self._block_size = max(1, min(_BLOCK_SIZE, int(large_bytes(runtime.settings)) // 8))
        # Whether the running op may have changed its target.
        self._has_begun = False

    @property
    def running(self) -> tuple[Definition, float] | None:
        """The op whose kernel is running, and since when."""
        return self._runtime.running.get(self)

    def run(self, definition: Definition, arguments: list[int], constants: list[Any]) -> None:
        if self._streams.is_closed:
            raise ContextLostError("the context has ended")
        if definition.integers:
            arguments, constants = decoder.with_constants(definition, arguments, constants)
        store, failed_writes, effect = self._store, self._failed_writes, definition.op.effect
        result_ids, operand_ids = arguments[: definition.results], arguments[definition.results :]
        # A view of a poisoned storage stays an alias of it, and an assignment may overwrite it.
        spares_first = effect is Effect.VIEW or (
            effect is Effect.ASSIGN and not (store.poisoned and failed_writes.blocks(arguments[0]))
        )
        # Poison is on values, and these read none.
        spares_all = bool(store.poisoned) and definition.op in (LAYOUT, SHARES_MEMORY)
        try:
            operands = [
                store.get(n, even_if_poisoned=spares_all or (spares_first and not index))
                if n > 0
                else constants[-n]
                for index, n in enumerate(operand_ids)
            ]
        except IndexError:
            raise ProtocolError("an operand names a constant that the batch lacks") from None
        self._has_begun = False
        outcome = self._attempt(definition, operands, result_ids, arguments)
        if isinstance(outcome, Failure):
            self._state.note_failure(outcome)
            store.failures.update(dict.fromkeys(result_ids, outcome))
            failed_writes.note_failure(definition, operand_ids, outcome, self._has_begun)
        else:
            store.arrays.update(zip(result_ids, outcome, strict=True))
            if store.poisoned and not spares_all:
                failed_writes.propagate(definition, operands, outcome)
        self._account.settle()

    def fail_write(self, definition: Definition, operand_ids: list[int], error: Exception) -> None:
        """For a write that raised in the hot loop. It may be half done, and so is not run again."""
        failure = self._reporter.failure_of(error, definition.op.name, definition.site)
        failure = self._reporter.report_op(failure, operand_ids[-1])
        self._state.note_failure(failure)
        has_begun = not isinstance(error, definition.op.early_errors)
        self._failed_writes.note_failure(definition, operand_ids, failure, has_begun)

    def run_chain(self, chain: Chain) -> None:
        self._uncounted_bytes += chain.passed * TENSOR_OVERHEAD_BYTES
        if self._uncounted_bytes >= UNCHECKED_BYTES:
            self._account.note(self._uncounted_bytes)
            self._uncounted_bytes = 0
        self._runtime.running[self] = chain.latest, time.monotonic()
        try:
            # A cancelled kernel may still be reading a write's target.
            left = chain.run(self._env(chain.results), may_write=not self.kernel_thread.is_running)
        except HalfDone as broken:
            self._fail_chain(chain, broken.error)
            left = chain.released
        del self._runtime.running[self]
        self._account.settle()
        for held in left:
            if isinstance(held, int):
                self._store.release(held)
            else:
                self.run(*held)

    def _fail_chain(self, chain: Chain, error: Exception) -> None:
        last = chain.latest
        failure = self._reporter.failure_of(error, last.op.name, last.site)
        failure = self._reporter.report_op(failure, 0)
        self._state.note_failure(failure)
        self._store.failures.update(dict.fromkeys(chain.results, failure))
        if chain.write:
            self._failed_writes.note_failure(last, chain.write[1], failure, has_begun=True)

    def _attempt(
        self, definition: Definition, operands: list[Any], result_ids: list[int], words: list[int]
    ) -> list[Array] | Failure:
        op, reporter = definition.op, self._reporter
        reason = None if op.effect is Effect.VIEW else self._state.stop_reason(result_ids)
        if reason and not (definition.skipped and definition.skipped[0] is reason):
            definition.skipped = reason, reporter.failure_of(reason, op.name, definition.site)
        for operand in operands:
            if type(operand) is Failure:
                reporter.report(operand, is_new=False)
                return operand
        if reason and definition.skipped:
            return definition.skipped[1]
        try:
            return self._compute(definition, operands, result_ids)
        except Exception as error:
            failure = reporter.failure_of(error, op.name, definition.site)
            if isinstance(error, op.early_errors):
                self._has_begun = False
        finally:
            self._runtime.running.pop(self, None)
        return reporter.report_op(failure, words[-1] if operands else 0)

    def _compute(
        self, definition: Definition, operands: list[Any], result_ids: list[int]
    ) -> list[Array]:
        op, is_view = definition.op, definition.op.effect is Effect.VIEW
        if definition.is_write:
            # A cancelled kernel may still be reading the target.
            self.kernel_thread.wait(result_ids)
            if not definition.is_large:
                self._has_begun = True
                definition.kernel(*operands)
                return []
        elif not is_view:
            self._account.reserve(definition.footprint)
        if predicted := predict_bytes(definition, operands):
            self._account.require(predicted)
        self._runtime.running[self] = definition, time.monotonic()
        env = self._env(result_ids, definition.device)
        if op.is_stateful:
            chosen = strategy.stateful(definition, self._stateful_kernels[op], operands, env)
        else:
            chosen = strategy.choose(definition, operands, env, self._runtime.helpers)
        self._has_begun = True
        run, needs_thread = chosen
        returned = self.kernel_thread.run(run, result_ids) if needs_thread else run()
        results = as_results(returned, definition.results)
        if is_view or not definition.result_bytes:
            # The values, or the strides, have decided how much was needed.
            old = [storage_of(x) for x in operands if isinstance(x, TENSOR)]
            fresh = held_bytes(old + results) - held_bytes(old)
            if fresh >= UNCHECKED_BYTES or not is_view:
                self._account.reserve(fresh)
        return results

    def _env(self, result_ids: Collection[int], device: Device = HOST) -> KernelEnv:
        share = self._runtime.thread_share
        return KernelEnv(
            self._state.cancel_check(result_ids),
            self._state.cancel_check(()),
            self._account,
            share.threads,
            share.block_threads,
            self._runtime.settings.step_s * 1e9,
            self._block_size,
            self._crew,
            device,
        )


def as_results(returned: Any, count: int) -> list[Array]:
    if not count:
        return []
    several = returned if isinstance(returned, list | tuple) else [returned]
    results: list[Any] = [x if type(x) is Resident else np.asarray(x) for x in several]
    if len(results) != count:
        raise RuntimeError(f"the kernel gave {len(results)} results where {count} were due")
    return results
