"""What a large or stateful kernel is given beside its operands."""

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
    memory: Account
    threads: int
    block_threads: int
    # How long one step between checks should take, on one core.
    step_ns: float
    # The elements in a block.
    block_size: int
    crew: Crew
    device: Device = HOST

    def copy(self, x: Array, order: blocks.Order | None, shape: Shape | None = None) -> Array:
        """A new array in that memory order, broadcast to `shape`. A cancel stops the copying."""
        result = self.memory.empty(Spec(x.shape if shape is None else shape, x.dtype), order)
        blocks.copy(result, x, self.check)
        return result
