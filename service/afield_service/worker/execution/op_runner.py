"""Runs one op with every care: failures, cancels, memory, and the way that its size calls for."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from afield_core.errors import (
    CancelledError,
    ContextLostError,
    ProtocolError,
    ResourceExhaustedError,
)
from afield_core.failure import Failed, Failure
from afield_core.op import Effect, Op
from afield_core.spec import Array
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb
from afield_service.backends.device import HOST, Device
from afield_service.backends.resident import Resident
from afield_service.worker.execution.chain import Chain
from afield_service.worker.execution.counters import ContextCounters
from afield_service.worker.execution.failed_writes import TENSOR, FailedWrites
from afield_service.worker.execution.worker_runtime import WorkerRuntime
from afield_service.worker.kernels import accelerated, fusion, strategy
from afield_service.worker.ops.allocation import predict_bytes
from afield_service.worker.ops.definition import UNCHECKED_BYTES, Definition
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.state.memory import Account
from afield_service.worker.state.scopes import Scope
from afield_service.worker.state.store import Store, held_bytes, storage_of
from afield_service.worker.transfer.context_streams import ContextStreams

# A temporary of this many float32 stays within a core's own cache. With fewer, threads would
# spend their time handing the GIL to each other.
_BLOCK_SIZE = 2**17


class OpRunner:
    def __init__(
        self,
        runtime: WorkerRuntime,
        account: Account,
        streams: ContextStreams,
        scope: Scope,
        abandoned: Mapping[int, str],
        stateful_kernels: Mapping[Op, Callable[..., Any]],
        counters: ContextCounters,
    ) -> None:
        self.counters = counters
        self.runtime, self.account, self.stateful_kernels = runtime, account, stateful_kernels
        self.store: Store = account.store
        self._streams, self._abandoned = streams, abandoned
        # The manager of the instructions that are running.
        self.scope = scope
        # Set by the thread of a cancelled kernel, once its last step is over.
        self._straggler: threading.Event | None = None
        # While a traced function runs: the call's line and results, and what has failed in it.
        self.call: tuple[str, list[int]] | None = None
        self.first_failure: Failure | None = None
        self.failed_writes = FailedWrites(
            self.store, functools.partial(self.report, first_hand=True)
        )
        # Whether the running op may have changed its target.
        self._has_begun = False
        self._last_mistake: tuple[object, int] = None, 0

    def define(self, message: pb.Definition) -> Definition:
        device = self.runtime.device(message.device)
        return Definition(message, self.runtime.settings, device)

    def run(self, definition: Definition, arguments: list[int], constants: list[Any]) -> None:
        if self._streams.is_closed:
            raise ContextLostError("the context has ended")
        store, failed_writes, effect = self.store, self.failed_writes, definition.op.effect
        result_ids, operand_ids = arguments[: definition.results], arguments[definition.results :]
        # A view of a failed storage stays an alias of it, and an assignment may mend it.
        spares_first = effect is Effect.VIEW or (
            effect is Effect.ASSIGN and not (store.poisoned and failed_writes.blocks(arguments[0]))
        )
        try:
            operands = [
                store.get(n, even_if_poisoned=spares_first and not index)
                if n > 0
                else constants[-n]
                for index, n in enumerate(operand_ids)
            ]
        except IndexError:
            raise ProtocolError("an operand names a constant that the batch lacks") from None
        self._has_begun = False
        outcome = self._attempt(definition, operands, result_ids, arguments)
        if isinstance(outcome, Failure):
            self.first_failure = self.first_failure or outcome
            store.failures.update(dict.fromkeys(result_ids, outcome))
            if definition.summary.role == pb.Definition.ASSIGNS:
                failed_writes.skip_assignment(operand_ids, outcome, self.scope)
            elif definition.is_write and arguments[0] in store.arrays:
                if self._has_begun:
                    store.poison(store.arrays[arguments[0]], outcome)
                else:
                    failed_writes.skip_write(arguments, outcome, self.scope)
        else:
            store.arrays.update(zip(result_ids, outcome, strict=True))
            if store.poisoned:
                failed_writes.carry(definition, operands, outcome)
        self.account.settle()

    def run_chain(self, chain: Chain) -> None:
        released = chain.released
        kept = chain.results.difference(released)
        self.runtime.running[self] = chain.steps[-1].definition, time.monotonic()
        try:
            self.store.arrays.update(
                fusion.run(chain.steps, chain.shape, kept, self._env(chain.results))
            )
        except Exception:
            # One by one, the ops meet it again, and the failure gets its own op's line.
            is_done = False
        else:
            is_done = True
        self.runtime.running.pop(self, None)
        self.account.settle()
        chain.steps.clear()
        for held in released if is_done else chain.held:
            if isinstance(held, int):
                self.store.release(held)
            else:
                self.run(*held)

    def stop_reason(self, scope: Scope, result_ids: Collection[int]) -> CancelledError | None:
        return self._reason_against(scope, self.call[1] if self.call else result_ids)

    @property
    def is_winding_down(self) -> bool:
        """Whether a stopped kernel has yet to see why, which must then stay on record."""
        return self._straggler is not None and not self._straggler.is_set()

    def _reason_against(self, scope: Scope, awaited: Collection[int]) -> CancelledError | None:
        if scope.reason is None and self._abandoned:
            why = next(filter(None, map(self._abandoned.get, awaited)), None)
            return CancelledError(why) if why else None
        return scope.reason

    def failure(self, error: Exception, op: str, site: str = "") -> Failure:
        if self.call:
            site = f"{site}, called at {self.call[0]}"
        if isinstance(error, MemoryError):
            error = ResourceExhaustedError(f"the worker's host is out of memory: {error}")
        if isinstance(error, Failed):
            return error.failure._replace(op=op, site=site, worker=self.runtime.name)
        return Failure.of(error, op, site, self.runtime.name)

    def report(self, failure: Failure, *, first_hand: bool) -> None:
        scope = self.scope
        if scope.reason or failure.is_cancel or (scope.has_reported_failure and not first_hand):
            return
        scope.has_reported_failure = True
        if first_hand:
            self.counters.add_failure(failure)
        lineage = scope.lineage
        incident = pb.Incident(
            failure=codec.write_failure(failure),
            scopes=[ancestor.id for ancestor in lineage],
            first_hand=first_hand,
        )
        self._streams.answer(pb.Envelope(incidents=[incident]))
        for ancestor in lineage:
            if ancestor.fail_fast:
                ancestor.cancel(CancelledError(failure.as_reason))

    def _attempt(
        self, definition: Definition, operands: list[Any], result_ids: list[int], words: list[int]
    ) -> list[Array] | Failure:
        for operand in operands:
            if type(operand) is Failure:
                self.report(operand, first_hand=False)
                return operand
        op = definition.op
        if op.effect is not Effect.VIEW and (reason := self.stop_reason(self.scope, result_ids)):
            if not definition.skipped or definition.skipped[0] is not reason:
                definition.skipped = reason, self.failure(reason, op.name, definition.site)
            return definition.skipped[1]
        try:
            return self._compute(definition, operands, result_ids)
        except Exception as error:
            failure = self.failure(error, op.name, definition.site)
            if isinstance(error, op.early_errors):
                self._has_begun = False
        finally:
            self.runtime.running.pop(self, None)
        if self.call and self.first_failure:
            # A call fails once, however many of its ops do.
            return self.first_failure
        failure = self._as_repeat(failure, words[-1] if operands else 0)
        self.report(failure, first_hand=True)
        return failure

    def _as_repeat(self, failure: Failure, last_operand_id: int) -> Failure:
        """A bad index or label fails an op and then its gradient, and that is one mistake."""
        mistake = last_operand_id, failure.kind, failure.message
        earlier, failure_id = self._last_mistake
        is_repeat = last_operand_id > 0 and mistake == earlier and not self.call
        if is_repeat and failure_id not in self.store.raised:
            return failure._replace(id=failure_id)
        self._last_mistake = mistake, failure.id
        return failure

    def _compute(
        self, definition: Definition, operands: list[Any], result_ids: list[int]
    ) -> list[Array]:
        is_view = definition.op.effect is Effect.VIEW
        if definition.is_write:
            # A cancelled kernel may still be reading the target.
            self._outwait_straggler(result_ids)
            if not definition.is_large:
                self._has_begun = True
                definition.kernel(*operands)
                return []
        elif not is_view:
            self.account.reserve(definition.footprint)
        if hidden := predict_bytes(definition.op, operands, definition.attributes):
            self.account.require(hidden)
        self.runtime.running[self] = definition, time.monotonic()
        env = self._env(result_ids, definition.device)
        if definition.op.is_stateful:
            kernel = self.stateful_kernels[definition.op]
            way = strategy.Strategy(
                lambda: accelerated.run_stateful(definition, kernel, operands, env), True
            )
        else:
            choose = strategy.choose if definition.device is HOST else accelerated.choose
            way = choose(definition, operands, env, self.runtime.helpers)
        self._has_begun = True
        returned = self._run_aside(way.run, result_ids) if way.needs_thread else way.run()
        results = as_results(returned, definition.results)
        if is_view or not definition.result_bytes:
            # The values, or the strides, have decided how much was needed.
            old = [storage_of(x) for x in operands if isinstance(x, TENSOR)]
            if (
                fresh := held_bytes(old + results) - held_bytes(old)
            ) >= UNCHECKED_BYTES or not is_view:
                self.account.reserve(fresh)
        return results

    def _env(self, result_ids: Collection[int], device: Device = HOST) -> KernelEnv:
        scope, settings = self.scope, self.runtime.settings

        awaited = self.call[1] if self.call else result_ids

        def check() -> None:
            if reason := self._reason_against(scope, awaited):
                raise reason.anew()

        block_size = max(1, min(_BLOCK_SIZE, settings.fuse_above_bytes // 8))
        share, step_ns = self.runtime.thread_share, settings.step_s * 1e9
        return KernelEnv(
            check, self.account, share.threads, share.block_threads, step_ns, block_size, device
        )

    def _run_aside(self, run: Callable[[], Any], result_ids: list[int]) -> Any:
        """The next instruction follows a cancel at once, while the kernel winds down."""
        self._outwait_straggler(result_ids)
        finished, outcome = threading.Event(), []

        def work() -> None:
            try:
                with np.errstate(all="ignore"):
                    outcome.append(run())
            except Exception as error:
                outcome.append(Failed(self.failure(error, "")))
            finally:
                finished.set()
                self._streams.wake()

        threading.Thread(target=work, name="afield-kernel", daemon=True).start()
        self._straggler = finished
        self._outwait_straggler(result_ids)
        if isinstance(outcome[0], Failed):
            raise outcome.pop()
        return outcome.pop()

    def _outwait_straggler(self, result_ids: list[int]) -> None:
        if finished := self._straggler:
            with contextlib.suppress(ContextLostError):
                self._streams.wait(
                    lambda: finished.is_set() or self.stop_reason(self.scope, result_ids)
                )
            if not finished.is_set():
                raise Failed(
                    Failure.of(self.stop_reason(self.scope, result_ids) or CancelledError())
                )
            self._straggler = None


def as_results(returned: Any, count: int) -> list[Array]:
    if not count:
        return []
    several = returned if isinstance(returned, list | tuple) else [returned]
    results: list[Any] = [x if type(x) is Resident else np.asarray(x) for x in several]
    if len(results) != count:
        raise RuntimeError(f"the kernel gave {len(results)} results where {count} were due")
    return results
