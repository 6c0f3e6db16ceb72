"""The ways to run an op whose tensors may lie on an accelerator."""

from collections.abc import Callable
from typing import Any

from afield_core.op import Effect
from afield_core.ops.variables import Cell
from afield_core.spec import Array
from afield_service.backends.resident import fetched
from afield_service.worker.kernels import large
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.job import Job
from afield_service.worker.processes.kernel_helpers import KernelHelpers
from afield_service.worker.state.store import Bundle, storage_of


def choose(
    definition: Definition, operands: list[Any], job: Job, helpers: KernelHelpers
) -> large.Way:
    def on_host(*arrays: Array) -> Any:
        return large.choose(definition.on_host, list(arrays), job, helpers).run()

    return large.Way(
        lambda: definition.kernel(*operands, check=job.check, on_host=on_host),
        is_aside=definition.op.effect is Effect.FRESH and definition.cost_ns >= job.step_ns / 5,
    )


def run_stateful(
    definition: Definition, kernel: Callable[..., Any], operands: list[Any], job: Job
) -> list[Any]:
    """A stateful op's kernel, such as a user's function, takes and gives NumPy arrays."""
    returned = kernel(job, *map(fetched, operands), **definition.attributes)
    return [
        each if isinstance(storage_of(each), Cell | Bundle) else job.device.place(each)
        for each in (returned if isinstance(returned, list | tuple) else [returned])
    ]
