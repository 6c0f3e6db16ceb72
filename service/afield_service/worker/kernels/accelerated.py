"""The ways to run an op whose tensors may lie on an accelerator."""

from collections.abc import Callable
from typing import Any

from afield_core.op import Effect
from afield_core.ops.variables import Cell
from afield_core.spec import Array
from afield_service.backends.resident import fetched
from afield_service.worker.kernels import strategy
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.processes.kernel_helpers import KernelHelpers
from afield_service.worker.state.store import PendingResults, storage_of


def choose(
    definition: Definition, operands: list[Any], env: KernelEnv, helpers: KernelHelpers
) -> strategy.Strategy:
    def on_host(*arrays: Array) -> Any:
        return strategy.choose(definition.on_host, list(arrays), env, helpers).run()

    return strategy.Strategy(
        lambda: definition.kernel(*operands, check=env.check, on_host=on_host),
        needs_thread=definition.op.effect is Effect.FRESH and definition.cost_ns >= env.step_ns / 5,
    )


def run_stateful(
    definition: Definition, kernel: Callable[..., Any], operands: list[Any], env: KernelEnv
) -> list[Any]:
    """A stateful op's kernel, such as a user's function, takes and gives NumPy arrays."""
    returned = kernel(env, *map(fetched, operands), **definition.attributes)
    return [
        each if isinstance(storage_of(each), Cell | PendingResults) else env.device.place(each)
        for each in (returned if isinstance(returned, list | tuple) else [returned])
    ]
