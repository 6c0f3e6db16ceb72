"""Chooses how a kernel runs: whole or in blocks, and on which thread or in which process.

The ops that are named here have a blockwise form written for them below, or in a module beside
this one. Those forms need the worker's memory account, so they are no field of `Op`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from afield_core import blocks, ops
from afield_core.dtypes import DType
from afield_core.op import Effect, Family
from afield_core.ops import counting, creation, indexing, manipulation, views
from afield_core.ops.linalg import products
from afield_core.ops.rules.inference import with_length
from afield_core.ops.variables import Cell
from afield_core.spec import Array, Shape, Spec
from afield_service.backends.aliasing import may_overlap_itself
from afield_service.backends.device import HOST
from afield_service.backends.resident import fetched
from afield_service.worker.kernels import (
    fusion,
    histogram,
    masks,
    reduction,
    scatter,
    tiles,
    transforms,
)
from afield_service.worker.ops.allocation import predict_bytes
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.processes.kernel_helpers import KernelHelpers
from afield_service.worker.processes.user_python import PendingResults
from afield_service.worker.state.store import storage_of

# Copying an operand into a helper, or a result out of one.
_COPY_NS_PER_BYTE = 0.1
# Up to this many steps, a kernel that would mostly be copying stays out of the helper.
_STEPS_LEFT_TO_FINISH = 4


class Strategy(NamedTuple):
    """A kernel that is ready to run, and whether it needs a thread other than the executor's."""

    run: Callable[[], Any]
    # It runs on afield-kernel, so that a cancel need not wait for the current step.
    needs_thread: bool = False


def choose(
    definition: Definition, operands: list[Any], env: KernelEnv, helpers: KernelHelpers
) -> Strategy:
    op, cost_ns = definition.op, definition.cost_ns
    if definition.device is not HOST:
        return _accelerated(definition, operands, env, helpers)
    plain = Strategy(lambda: definition.kernel(*operands))
    if definition.is_write:
        env = env.for_brief_write() if cost_ns <= env.step_ns else env
        return _write(definition, operands, env) or plain
    if op in (views.RESHAPE, views.RAVEL):
        return _reshape(definition, operands[0], env) or plain
    if op is counting.HISTOGRAM and (
        count := histogram.in_blocks(operands, env, **definition.attributes)
    ):
        return Strategy(count)
    if op is indexing.GATHER and definition.is_large and _is_masked(definition, operands, env):
        return Strategy(lambda: masks.read(operands[0], operands[1], env))
    # Nothing says how a plugin's blocks combine, nor that its kernel takes a part of its operand.
    is_reduction = op.family is Family.REDUCTION and ops.is_built_in(op) and len(operands) == 1
    is_reduction = is_reduction and isinstance(operands[0], np.ndarray)
    is_shared = is_reduction and definition.is_large and cost_ns < env.step_ns
    if is_shared and (reduce := reduction.by_rows(definition, operands[0], env)):
        return Strategy(reduce, needs_thread=cost_ns >= env.step_ns / 5)
    if op is manipulation.REPEAT_EACH:
        # The counts decide the work, and the client has not seen them.
        cost_ns += predict_bytes(definition, operands) / 2
    # The system clears the pages of zeros only when they are first used.
    if op.effect is Effect.VIEW or op is creation.ZEROS or cost_ns < env.step_ns / 5:
        return plain
    if op in (creation.FULL, creation.FULL_LIKE):
        return Strategy(lambda: _fill(definition, operands, env))
    if op is creation.EYE:
        return Strategy(lambda: _eye(env, **definition.attributes))
    arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
    axis: Any = definition.attributes.get("axis")
    if op is manipulation.CONCAT and axis is not None:
        return Strategy(lambda: _join(operands, axis, env))
    if op is manipulation.STACK and len(arrays) == len(operands):
        return Strategy(lambda: _join([np.expand_dims(x, axis) for x in arrays], axis, env))
    if cost_ns < env.step_ns:
        return plain._replace(needs_thread=True)
    if op is products.MATMUL:
        x1, x2 = operands
        return Strategy(lambda: tiles.matmul(x1, x2, env), needs_thread=True)
    if (
        op in transforms.OPS
        and arrays
        and (run := transforms.in_blocks(definition, arrays[0], env))
    ):
        return Strategy(run, needs_thread=True)
    if is_reduction:
        in_blocks = reduction.Reduction(definition, arrays[0], env)
        if in_blocks.filler:
            return Strategy(in_blocks.run, needs_thread=True)
    copy_ns = _COPY_NS_PER_BYTE * (definition.result_bytes + sum(x.nbytes for x in arrays))
    if copy_ns > cost_ns / 5 and cost_ns < _STEPS_LEFT_TO_FINISH * env.step_ns:
        return plain._replace(needs_thread=True)
    return Strategy(lambda: helpers.run(definition, operands, env), needs_thread=True)


def stateful(
    definition: Definition, kernel: Callable[..., Any], operands: list[Any], env: KernelEnv
) -> Strategy:
    """A stateful op's kernel, such as a user's function, takes and gives NumPy arrays."""

    def run() -> list[Any]:
        returned = kernel(env, *map(fetched, operands), **definition.attributes)
        return [
            x if isinstance(storage_of(x), Cell | PendingResults) else env.device.place(x)
            for x in (returned if isinstance(returned, list | tuple) else [returned])
        ]

    return Strategy(run, needs_thread=True)


def _accelerated(
    definition: Definition, operands: list[Any], env: KernelEnv, helpers: KernelHelpers
) -> Strategy:
    def on_host(*arrays: Array) -> Any:
        return choose(definition.on_host, list(arrays), env, helpers).run()

    return Strategy(
        lambda: definition.kernel(*operands, check=env.check, on_host=on_host),
        needs_thread=definition.op.effect is Effect.FRESH and definition.cost_ns >= env.step_ns / 5,
    )


def _is_masked(definition: Definition, operands: list[Any], env: KernelEnv) -> bool:
    """Whether the index is one mask over all axes, which is better taken in blocks."""
    if definition.attributes["pattern"] != (indexing.ARRAY,):
        return False
    x, mask = operands
    is_mask = mask.dtype.kind == "b" and mask.shape == x.shape and mask.ndim and mask.size
    return bool(is_mask) and not _is_done_at_once(definition, mask, env)


def _is_done_at_once(definition: Definition, mask: Array, env: KernelEnv) -> bool:
    """A brief op through a mask with long runs is little but a copy, which threads do not help."""
    return definition.cost_ns < env.step_ns / 5 and not masks.is_ragged(mask)


def _write(definition: Definition, operands: list[Any], env: KernelEnv) -> Strategy | None:
    if may_overlap_itself(operands[0]):
        return None
    if definition.op is indexing.SETITEM:
        pattern, index = definition.attributes["pattern"], operands[-1]
        is_masked = pattern == (indexing.ARRAY,) and index.dtype.kind == "b"
        if is_masked and _is_done_at_once(definition, index, env):
            return None
        return _assign(pattern, operands, env)
    target, *others = operands
    if not (kernel := definition.block_kernel) or not _can_be_cut(target, *others):
        return None
    # Here, so that a cancel during a copy finds the write not yet begun.
    others = [_apart(target, x, env) for x in others]
    return Strategy(lambda: fusion.update(kernel, target, others, definition.cost_ns, env))


def _can_be_cut(target: Array, *values: Any) -> bool:
    return bool(target.ndim and target.size) and all(
        np.ndim(value) <= target.ndim for value in values
    )


def _assign(pattern: indexing.Pattern, operands: list[Any], env: KernelEnv) -> Strategy | None:
    target, value, *rest = operands
    if indexing.ARRAY in pattern or any(isinstance(entry, bool) for entry in pattern):
        assign = scatter.in_blocks(target, value, rest, pattern, env)
        return Strategy(assign) if assign else None
    target = indexing.SLICE.kernel(np, target, *rest, pattern=pattern)
    if not _can_be_cut(target, value):
        return None
    if isinstance(value, np.ndarray) and fusion.is_same_view(target, value):
        # The second half of `x[1:] += y`.
        return Strategy(lambda: None)
    value = _apart(target, value, env)
    if not isinstance(value, np.ndarray):
        scalar, value = value, np.empty((), target.dtype)
        value[()] = scalar
    return Strategy(lambda: blocks.copy(target, value, env.check))


def _reshape(definition: Definition, x: Array, env: KernelEnv) -> Strategy | None:
    """One that has to copy is a kernel like any other."""
    order = definition.attributes.get("order") or "C"
    if np.size(x) < env.step_ns / 5 or order not in ("C", "F"):
        return None
    if not predict_bytes(definition, [x]):
        return None
    axes = range(x.ndim)[:: 1 if order == "C" else -1]
    return Strategy(lambda: definition.kernel(env.copy(x, axes)))


def _apart(target: Array, value: Any, env: KernelEnv) -> Any:
    return env.copy(value, blocks.order_of(value)) if fusion.overlaps(target, value) else value


def _fill(definition: Definition, operands: list[Any], env: KernelEnv) -> Array:
    *models, value = operands
    if models:
        sample = definition.kernel(blocks.corner(models[0]), 0)
        shape, order = models[0].shape, blocks.order_of(sample)
    else:
        shape, order = definition.attributes["shape"], None
    filling = creation.FULL.kernel(
        np, value, shape=np.shape(value)[-len(shape) :], dtype=definition.attributes["dtype"]
    )
    return env.copy(filling, order, shape)


def _eye(env: KernelEnv, *, shape: Shape, k: int, dtype: DType) -> Array:
    result = env.copy(np.zeros((), dtype), None, shape)
    np.fill_diagonal(result[max(-k, 0) :, max(k, 0) :], 1)
    return result


def _join(parts: list[Array], axis: int, env: KernelEnv) -> Array:
    sample = np.concat([blocks.corner(part) for part in parts], axis)
    shape = with_length(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    result = env.memory.empty(Spec(shape, sample.dtype), blocks.order_of(sample))
    unfilled = np.moveaxis(result, axis, 0)
    for part in parts:
        env.check()
        length = part.shape[axis]
        blocks.copy(unfilled[:length], np.moveaxis(part, axis, 0), env.check)
        unfilled = unfilled[length:]
    return result
