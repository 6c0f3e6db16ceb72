"""What a large kernel has at hand while it runs."""

from dataclasses import dataclass

from afield_core.blocks import Check
from afield_service.backends.device import HOST, Device
from afield_service.worker.state.memory import Account


@dataclass(frozen=True)
class KernelEnv:
    check: Check
    memory: Account
    threads: int
    block_threads: int
    # How long one step between checks should take, on one core.
    step_ns: float
    # The elements in a block of elementwise work.
    block_size: int
    device: Device = HOST
