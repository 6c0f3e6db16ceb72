"""The kernels of `af.read`, `af.describe` and `af.write`, which hand the work to a helper."""

import contextlib
import functools
import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from afield_core import blocks
from afield_core.errors import RemoteError, ResourceExhaustedError
from afield_core.failure import Failure, FailureError
from afield_core.op import Op
from afield_core.ops import stateful
from afield_core.spec import Array, Spec
from afield_proto.limits import MiB
from afield_proto.shm.pool import Pool
from afield_proto.shm.segments import Segment
from afield_service.config import data_roots
from afield_service.config.settings import WorkerSettings
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.processes import conveyor
from afield_service.worker.processes.conveyor import Block, Done, Pulse, Room, Span
from afield_service.worker.processes.fork_server import ForkServer
from afield_service.worker.processes.helper import Helper
from afield_service.worker.processes.kernel_helpers import KernelHelpers
from afield_service.worker.stateful_ops.data import reading, survey, writing
from afield_service.worker.stateful_ops.data.stores.file import changed
from afield_service.worker.stateful_ops.data.stores.local import LocalFile
from afield_service.worker.stateful_ops.data.stores.roots import Roots

# What a helper may grow by, for its libraries and its blocks, on top of the memory limit.
_UNCOUNTED_BYTES = 384 * MiB
# A helper that is busy and gets nowhere has this many deadlines. A huge chunk takes its time.
_BUSY_DEADLINES = 10
# The longest that a cancelled write holds up its context for the clearing up, which then goes on.
_DISCARDING_S = 2.0
_CHECK_INTERVAL_S = 0.02


class DataKernels:
    """Runs each request in a helper process, within the worker's roots.

    Every context's afield-kernel uses it, and afield-discard. The pools do their own locking.
    """

    def __init__(self, settings: WorkerSettings, fork_server: ForkServer) -> None:
        self._settings = settings
        # Not those of the kernels, since these keep large libraries loaded.
        self._helpers = KernelHelpers(fork_server)
        self._segments = Pool(Segment.create)
        self.kernels: dict[Op, Callable[..., Any]] = {
            stateful.READ_FILE: self._read,
            stateful.DESCRIBE_FILE: self._describe,
            stateful.WRITE_FILE: self._write,
        }

    def _read(self, env: KernelEnv, request: Array) -> list[Array]:
        talk = self._talk(reading.read, request, env)
        told = self._hold(talk)
        # The runner reserves again for a result whose size the client did not know.
        env.memory.settle()
        return [np.empty(0) if talk.array is None else talk.array, told]

    def _describe(self, env: KernelEnv, request: Array) -> Array:
        return self._hold(self._talk(survey.describe, request, env))

    def _write(self, env: KernelEnv, request: Array, piece: Array | None = None) -> Array:
        talk = self._talk(writing.write, request, env, piece)
        if talk.options["step"] != "discard":
            return self._hold(talk)

        def discard() -> None:
            with contextlib.suppress(Exception):
                self._hold(talk)

        talk.env = env._replace(check=lambda: None)
        thread = threading.Thread(target=discard, name="afield-discard", daemon=True)
        thread.start()
        thread.join(_DISCARDING_S)
        return stateful.as_message(None)

    def _talk(
        self, function: Callable[..., Any], request: Array, env: KernelEnv, x: Array | None = None
    ) -> "_Talk":
        options, settings = json.loads(request.tobytes()), self._settings
        use = data_roots.WRITING if function is writing.write else data_roots.READING
        allowed = settings.write_roots if function is writing.write else settings.data_roots
        options |= {"roots": Roots(allowed, options.pop("folder"), use), "threads": env.threads}
        return _Talk(function, options, env, settings.transport_deadline_s, use.verb, x)

    def _hold(self, talk: "_Talk") -> Array:
        segment = self._segments.take(conveyor.SEGMENT_BYTES)
        try:
            with self._helpers.borrowed() as helper:
                outcome = talk.hold(helper, segment)
        finally:
            self._segments.give_back(segment)
        if isinstance(outcome, Failure):
            raise FailureError(outcome)
        return stateful.as_message(outcome)


class _Talk:
    """The worker's end of one conversation: it copies the blocks, and watches the helper."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        env: KernelEnv,
        deadline_s: float,
        verb: str,
        array: Array | None,
    ) -> None:
        self._function, self.options, self.env = function, options, env
        self._deadline_s, self._gives = deadline_s, array is not None
        self._cannot = f"cannot {verb} {data_roots.shown(options['url'])}"
        self.array = array
        self._heard_at = self._advanced_at = time.monotonic()
        self._scratch_bytes = 0

    def hold(self, helper: Helper, segment: Segment) -> Any:
        """Gives what the helper's function gave, or its failure."""
        most_bytes = helper.own_bytes() + _UNCOUNTED_BYTES
        watch = functools.partial(self._watch, helper, most_bytes)
        is_spent = True
        try:
            for message in helper.converse(self._function, self.options, segment, watch):
                self._heard_at = time.monotonic()
                if message != Pulse(has_advanced=False):
                    self._advanced_at = self._heard_at
                if type(message) is Room:
                    self._make_room(message)
                elif type(message) is Block:
                    self._copy(message, message.found_in(segment.memory))
                elif type(message) is Span:
                    self._read(message, watch)
            assert type(message) is Done
            is_spent = message.is_spent or helper.own_bytes() > _UNCOUNTED_BYTES
            return message.outcome
        except ResourceExhaustedError as error:
            raise ResourceExhaustedError(f"{self._cannot}: {error}") from None
        except RemoteError as error:
            hint = "" if "step" in self.options else " Or the file is damaged."
            raise OSError(f"{self._cannot}: {error}{hint}") from None
        finally:
            if is_spent:
                helper.kill()

    def _watch(self, helper: Helper, most_bytes: int) -> None:
        self.env.check()
        # A chunk or a page can expand to any size, whatever its file declares.
        if (excess := helper.own_bytes() - most_bytes - self._scratch_bytes) > 0:
            self.env.memory.require(excess)
        for since, times in (self._heard_at, 1), (self._advanced_at, _BUSY_DEADLINES):
            if time.monotonic() - since > (wait_s := times * self._deadline_s):
                raise TimeoutError(
                    f"{self._cannot}: no progress for {wait_s:g} s (--transport-deadline)"
                )

    def _make_room(self, room: Room) -> None:
        memory, spec = self.env.memory, Spec(room.shape, room.dtype)
        if self.array is not None:
            memory.reserve(max(0, spec.nbytes - self.array.nbytes))
            # The system moves the pages, and copies none.
            self.array.resize(room.shape, refcheck=False)
            return
        memory.reserve(spec.nbytes + room.scratch_bytes)
        self._scratch_bytes = room.scratch_bytes
        if spec.size:
            flat = memory.empty(Spec((math.prod(room.shape),), room.dtype))
            self.array = flat.reshape(room.shape, order=room.order)
        else:
            self.array = np.empty(room.shape, room.dtype)

    def _read(self, span: Span, watch: Callable[[], None]) -> None:
        """On other threads, since a network disk may never answer, and a cancel must not wait."""
        assert self.array is not None
        target = self.array[span.rows].reshape(-1).view(np.uint8)
        finished, errors = threading.Event(), list[Exception]()

        def read(parts: Iterator[blocks.Block]) -> None:
            file = LocalFile(span.path)
            for (part,) in parts:
                count = file.read_into(span.start + part.start, target[part].data)
                if file.version != span.version or count != len(target[part]):
                    raise changed(file.label)
                self._heard_at = self._advanced_at = time.monotonic()

        def run() -> None:
            try:
                parts = blocks.cut(target.shape, conveyor.SLOT_BYTES)
                blocks.work_through(parts, read, self.env.threads, self.env.check)
            except Exception as error:
                # The traceback would hold the array.
                errors.append(error.with_traceback(None))
            finally:
                finished.set()

        threading.Thread(target=run, name="afield-read", daemon=True).start()
        while not finished.wait(_CHECK_INTERVAL_S):
            watch()
        if errors:
            raise errors.pop()

    def _copy(self, block: Block, slot: Array) -> None:
        assert self.array is not None
        part = conveyor.part_of(self.array, block.box)
        np.copyto(*((slot, part) if self._gives else (part, slot)))
