"""The worker's side of one helper process."""

import contextlib
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

from afield_core import blocks
from afield_core.errors import AfieldError, CancelledError, RemoteError, ResourceExhaustedError
from afield_core.failure import Failure, FailureError
from afield_core.spec import Array
from afield_proto import limits
from afield_proto.shm.pool import Pool, adopt_segment
from afield_proto.shm.segments import Segment
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.processes import channel, helper_main, memory_guard
from afield_service.worker.processes.channel import Channel, InSegment
from afield_service.worker.processes.conveyor import Done, Pulse
from afield_service.worker.processes.fork_server import ForkServer
from afield_service.worker.processes.output_pipes import OutputPipes, Printer

_CHECK_INTERVAL_MS = 4
# Each look takes a core from one of a kernel's threads, and all the others then wait for that one.
_KERNEL_CHECK_INTERVAL_MS = 20
# How long a user's function has after it is asked to stop, and then after it is interrupted.
_ASKED_S = 0.03
_INTERRUPTED_S = 0.03


class Helper:
    """Calls functions in one helper process, and stops or kills it at a cancel.

    One thread uses it at a time, mostly an afield-kernel, which `KernelHelpers` or the lock of its
    user's process sees to. Others read only `is_alive`.
    """

    def __init__(
        self, fork_server: ForkServer, segments: Pool[Segment], *, runs_user_code: bool
    ) -> None:
        self._fork_server, self._segments = fork_server, segments
        self._runs_user_code = runs_user_code
        self._flag = Segment.create(1)
        pipes = [os.pipe() for _ in range(2 * runs_user_code)]
        self._output = OutputPipes([reading for reading, _ in pipes])
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours.detach())
        self.is_alive, self.pid = True, 0
        try:
            given = [theirs.fileno(), self._flag.descriptor, *(writing for _, writing in pipes)]
            self.pid = fork_server.spawn(given)
        except BaseException:
            self.kill()
            raise
        finally:
            theirs.close()
            for _, writing in pipes:
                os.close(writing)

    @property
    def has_died(self) -> bool:
        """Between calls, its channel stirs only by closing."""
        return not self.is_alive or self._is_ready(0)

    def call(
        self,
        function: Callable[..., list[Any]],
        operands: list[Any],
        options: dict[str, Any],
        env: KernelEnv,
        printer: Printer | None = None,
    ) -> list[Array]:
        placed, nbytes = channel.place(operands)
        segment = self._segments.take(nbytes) if nbytes else None
        self._flag.memory[0], self._output.printer = 0, printer
        held = [segment] if segment else []
        try:
            if segment:
                channel.write(operands, placed, segment.memory, env.check)
            name = segment.name if segment else ""
            call = helper_main.Call(function, placed, options, name, env.threads)
            self._channel.send(call, [segment.descriptor] if segment else [])
            return self._collect(self._await_answer(env.check), held, env)
        except (EOFError, ConnectionError):
            self._output.forward()
            raise self._exit_error(self.kill()) from None
        finally:
            self._output.printer = None
            for segment in held:
                self._segments.give_back(segment)

    def converse(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        segment: Segment,
        check: blocks.Check,
    ) -> Iterator[Any]:
        """What `function` asks through its conveyor. Going on to the next answers a request.

        Whoever stops before `Done` must kill the helper.
        """
        try:
            opening = helper_main.Conversation(function, options, segment.name)
            self._channel.send(opening, [segment.descriptor])
            message = None
            while type(message) is not Done:
                check()
                yield (message := self._await_answer(check))
                if type(message) is not Pulse:
                    self._channel.send(None)
        except (EOFError, ConnectionError):
            raise self._exit_error(self.kill()) from None

    def own_bytes(self) -> int:
        """The memory that it shares with no other process, or 0 where the system does not tell."""
        return memory_guard.own_bytes(self.pid)

    def kill(self) -> int | None:
        if not self.is_alive:
            return None
        self.is_alive = False
        code = self._fork_server.end(self.pid) if self.pid else None
        if self.pid and code is None and not self._is_ready(0):
            # It has outlived its fork server. Its channel is open, so the id is still its own.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._channel.close()
        self._output.close()
        return code

    def _await_answer(self, check: blocks.Check) -> Any:
        interval_ms = _CHECK_INTERVAL_MS if self._runs_user_code else _KERNEL_CHECK_INTERVAL_MS
        try:
            while not self._is_ready(interval_ms):
                check()
        except CancelledError:
            if not (self._runs_user_code and self._stops_when_told()):
                self.kill()
            raise
        answer = self._channel.receive()[0]
        self._output.forward()
        return answer

    def _stops_when_told(self) -> bool:
        self._flag.memory[0] = 1
        if not self._answers_within(_ASKED_S):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, helper_main.INTERRUPT)
            if not self._answers_within(_INTERRUPTED_S):
                return False
        try:
            answer = self._channel.receive()[0]
        except (EOFError, ConnectionError):
            self._output.forward()
            return False
        self._output.forward()
        if isinstance(answer, helper_main.Results) and answer.nbytes:
            self._decline_results()
        return True

    def _answers_within(self, wait_s: float) -> bool:
        give_up_at = time.monotonic() + wait_s
        while not self._is_ready(_CHECK_INTERVAL_MS):
            if time.monotonic() > give_up_at:
                return False
        return True

    def _decline_results(self) -> None:
        self._channel.send("")
        self._channel.receive()

    def _collect(
        self, answer: helper_main.Results | Failure, held: list[Segment], env: KernelEnv
    ) -> list[Array]:
        if isinstance(answer, Failure):
            raise FailureError(answer)
        if not answer.nbytes:
            return answer.placed
        if answer.nbytes > env.memory.limit:
            self._decline_results()
            env.memory.reserve(answer.nbytes)
        if not held or held[0].nbytes < answer.nbytes:
            if held:
                self._segments.give_back(held.pop())
            try:
                held.append(self._segments.take(answer.nbytes))
            except Exception:
                # Or it would take the next call for the segment that it is waiting for.
                self._decline_results()
                raise
        segment = held[0]
        self._channel.send(segment.name, [segment.descriptor])
        self._await_answer(env.check)
        first = answer.placed[0]
        if (
            not self._runs_user_code
            and len(answer.placed) == 1
            and answer.nbytes >= max(limits.ADOPTED_BYTES, 0.8 * segment.nbytes)
            and first.shape == first.stored_shape
        ):
            flat = adopt_segment(held.pop(), self._segments, first.dtype, math.prod(first.shape))
            return [blocks.laid_out(flat, first.shape, first.order)]
        return [
            env.copy(x.stored_in(segment.memory), x.order, x.shape) if type(x) is InSegment else x
            for x in answer.placed
        ]

    def _is_ready(self, wait_ms: int) -> bool:
        poll = select.poll()
        for descriptor in (self._channel.fileno(), *self._output.wanted):
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(wait_ms))
        if ready.keys() - {self._channel.fileno()}:
            self._output.forward()
        return self._channel.fileno() in ready

    def _exit_error(self, code: int | None) -> AfieldError:
        how = "ended" if code is None else f"exited with status {code}"
        advice = "The host may be out of memory."
        if code == memory_guard.OUT_OF_MEMORY:
            how = "was killed just short of the worker's cgroup's memory limit"
            advice = "Drop tensors, or raise that limit."
        elif code is not None and code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if self._runs_user_code:
            advice = "Its resources are lost; no tensor is."
        kind = ResourceExhaustedError if code == memory_guard.OUT_OF_MEMORY else RemoteError
        what = "function" if self._runs_user_code else "kernel"
        return kind(f"the process that ran the {what} {how}. {advice}")
