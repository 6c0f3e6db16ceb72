"""What a large or stateful kernel is given beside its operands."""

import threading
import time
from typing import NamedTuple

from afield_core import blocks
from afield_core.spec import Array, Shape, Spec
from afield_service.backends.device import HOST, Device
from afield_service.worker.ops.crew import Crew
from afield_service.worker.state.memory import Account


class KernelEnv(NamedTuple):
    """A kernel's check for a cancel, its memory account, and its share of threads and time.

    afield-executor makes it, and any thread of the kernel may use it. It never changes.
    """

    check: blocks.Check
    # Unlike `check`, it does not raise because one of the results is no longer awaited.
    check_scope: blocks.Check
    memory: Account
    threads: int
    block_threads: int
    # How long one step between checks should take, on one core.
    step_ns: float
    # The elements in a block.
    block_size: int
    crew: Crew
    device: Device = HOST

    def for_brief_write(self) -> "KernelEnv":
        """A write that is stopped loses its target, so this lets it have a whole kernel step.

        It should be over by then, but values such as subnormal numbers can make an op slow. The
        step is in each thread's processor time, so that a busy machine costs no data.
        """
        check, step_ns, starts = self.check_scope, self.step_ns, dict[int, int]()

        def check_after_a_step() -> None:
            now = time.thread_time_ns()
            if now - starts.setdefault(threading.get_ident(), now) > step_ns:
                check()

        return self._replace(check=check_after_a_step)

    def copy(self, x: Array, order: blocks.Order | None, shape: Shape | None = None) -> Array:
        """A new array in that memory order, broadcast to `shape`. A cancel stops the copying."""
        result = self.memory.empty(Spec(x.shape if shape is None else shape, x.dtype), order)
        blocks.copy(result, x, self.check)
        return result
