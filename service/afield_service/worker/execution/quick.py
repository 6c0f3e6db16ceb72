"""The executor's hot loops: one runs small ops, and one passes over those of a cancelled scope."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from afield_core.ops.indexing import SLICE
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.execution.failed_writes import FailedWrites
from afield_service.worker.execution.kernel_thread import KernelThread
from afield_service.worker.execution.op_runner import as_results
from afield_service.worker.execution.run_state import RunState
from afield_service.worker.ops.definition import UNCHECKED_BYTES, Definition

_WRITES = pb.Definition.WRITES


class QuickOps:
    """Runs quick ops, small writes and releases, for as long as nothing is out of the ordinary.

    Each loop gives the place of the first instruction that it leaves to the runner. They decode for
    themselves and spell out what they could call, since a call takes as long as a small kernel.

    It runs under the executor's lock. Other threads read `latest` without it.
    """

    def __init__(
        self,
        state: RunState,
        abandoned: Mapping[int, str],
        kernel_thread: KernelThread,
        failed_writes: FailedWrites,
    ) -> None:
        self._failed_writes = failed_writes
        self._state, self._abandoned, self._kernel_thread = state, abandoned, kernel_thread
        # The last op to begin. It gives a run of small ops a line.
        self.latest: Definition | None = None
        # What quick ops may still make before the memory limit is looked at again.
        self._allowance = self._granted = 0
        # Raised by the write that `run` has stopped at, which is the next instruction to be run.
        self._error: Exception | None = None
        # Set by `FunctionCalls`: runs a traced function that is as brief as a quick op, or says no.
        self.run_call: Callable[[Definition, list[int], float], bool] = lambda *_: False

    def take_error(self) -> Exception | None:
        error, self._error = self._error, None
        return error

    def run(
        self,
        words: list[int],
        at: int,
        definitions: Mapping[int, Definition],
        constants: list[Any],
        below_ns: float = math.inf,
    ) -> int:
        if self._error:
            return at
        state, ndarray, abandoned = self._state, np.ndarray, self._abandoned
        arrays, failures, poisoned = state.store.arrays, state.store.failures, state.store.poisoned
        scope, counters, allowance, end = state.scope, state.counters, self._allowance, len(words)
        # A cancelled kernel may still be reading a write's target.
        may_write = not self._kernel_thread.is_running
        while at < end:
            word = words[at]
            if word < 0:
                if arrays.pop(-word, None) is None:
                    failures.pop(-word, None)
                at += 1
                continue
            definition = definitions.get(word)
            if definition is None:
                break
            if definition.quick_ns >= below_ns:
                following = at + definition.words
                if (
                    not definition.is_call
                    or following > end
                    or scope.reason
                    or poisoned
                    or abandoned
                ):
                    break
                if not self.run_call(definition, words[at + 1 : following], below_ns):
                    break
                at = following
                continue
            length = definition.words
            following = at + length
            allowance -= definition.footprint
            if allowance < 0 and (allowance := self._renew() - definition.footprint) < 0:
                allowance = self._granted
                break
            if following > end or scope.reason or poisoned or abandoned:
                break
            self.latest = definition
            if definition.is_write:
                if not (
                    may_write and self._write(definition, words[at + 1 : following], constants)
                ):
                    break
            else:
                try:
                    if definition.integers:
                        if length - definition.integers != 3:
                            break
                        result = definition.kernel(
                            arrays[words[at + 2]], *words[at + 3 : following]
                        )
                    elif length == 4:
                        first, second = words[at + 2], words[at + 3]
                        result = definition.kernel(
                            arrays[first] if first > 0 else constants[-first],
                            arrays[second] if second > 0 else constants[-second],
                        )
                    elif length == 3 and words[at + 2] > 0:
                        result = definition.kernel(arrays[words[at + 2]])
                    else:
                        ids = words[at + 2 : following]
                        result = definition.kernel(
                            *[arrays[n] if n > 0 else constants[-n] for n in ids]
                        )
                    if type(result) is not ndarray:
                        is_scalar = isinstance(result, np.generic)
                        result = np.asarray(result) if is_scalar else as_results(result, 1)[0]
                except Exception:
                    # Whatever went wrong does so again in the runner, where it is given its name.
                    break
                arrays[words[at + 1]] = result
                del result
            counters.ops += 1
            at = following
        self._allowance = allowance
        return at

    def _renew(self) -> int:
        """Count the last allowance as spent, and grant the next."""
        room = self._state.account.note(self._granted)
        self._granted = max(0, min(UNCHECKED_BYTES, int(room)))
        return self._granted

    def _write(self, definition: Definition, operands: list[Any], constants: list[Any]) -> bool:
        """False if an operand is missing, or if the kernel raised."""
        arrays = self._state.store.arrays
        try:
            operands[0] = arrays[operands[0]]
            for place in range(1, len(operands) - definition.integers):
                n = operands[place]
                operands[place] = arrays[n] if n > 0 else constants[-n]
        except LookupError:
            return False
        try:
            definition.kernel(*operands)
        except Exception as error:
            self._error = error
            return False
        return True

    def skip(
        self,
        words: list[int],
        at: int,
        definitions: Mapping[int, Definition],
        constants: list[Any],
    ) -> int:
        """Pass over a cancelled scope's ops, once the runner has met one of each definition."""
        state, store = self._state, self._state.store
        arrays, failures, poisoned = store.arrays, store.failures, store.poisoned
        reason, end, ops = state.scope.reason, len(words), 0
        if self._error or state.call:
            return at
        while at < end:
            word = words[at]
            if word < 0:
                if failures.pop(-word, None) is None:
                    arrays.pop(-word, None)
                at += 1
                continue
            definition = definitions.get(word)
            if definition is None or (following := at + definition.words) > end:
                break
            skipped, last = definition.skipped, following - definition.integers
            if definition.op is SLICE and last == at + 3:
                # A view is made in any scope, and shares its operand's poison.
                try:
                    arrays[words[at + 1]] = definition.kernel(
                        arrays[words[at + 2]], *words[last:following]
                    )
                except Exception:
                    break
            elif not skipped or skipped[0] is not reason:
                break
            elif definition.only_computes:
                failure = skipped[1]
                # An operand's own failure comes first.
                for n in words[at + 2 : last]:
                    if n in failures:
                        failure = failures[n]
                        break
                    if poisoned and n in arrays and (poison := store.poison_of(arrays[n])):
                        failure = poison
                        break
                failures[words[at + 1]] = failure
            elif not (
                definition.role == _WRITES
                and self._failed_writes.skip_again(definition, words[at + 1 : last])
            ):
                break
            ops += 1
            at = following
        state.counters.ops += ops
        return at
