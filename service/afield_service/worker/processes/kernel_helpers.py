"""Helper processes for large kernels that cannot be split, which a cancel simply kills."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from afield_core.spec import Array
from afield_proto.shm.pool import Pool
from afield_proto.shm.segments import Segment
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.processes import helper_main
from afield_service.worker.processes.fork_server import ForkServer
from afield_service.worker.processes.helper import Helper


class KernelHelpers:
    """A pool of helpers: each running kernel has one to itself, and one more stands ready.

    All afield-kernel threads share it, with the timer that warms it up. Taking a helper is one
    `pop`, so there is no lock.
    """

    def __init__(self, fork_server: ForkServer) -> None:
        segments = Pool(Segment.create)
        self._start = functools.partial(Helper, fork_server, segments, runs_user_code=False)
        self._ready: list[Helper] = []

    def stand_by(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            if not self._ready:
                self._ready.append(self._start())

    def run(self, definition: Definition, operands: list[Any], env: KernelEnv) -> list[Array]:
        with self.borrowed() as helper:
            options = {"op": definition.key, "attributes": definition.attributes}
            return helper.call(helper_main.run_kernel, operands, options, env)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Helper]:
        helper = self._take()
        try:
            yield helper
        finally:
            if helper.is_alive and not self._ready:
                self._ready.append(helper)
            else:
                helper.kill()
                self.stand_by()

    def _take(self) -> Helper:
        with contextlib.suppress(IndexError):
            while (helper := self._ready.pop()).has_died:
                helper.kill()
            return helper
        return self._start()
