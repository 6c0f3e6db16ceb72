"""Picks the way to run an op that is too large to run unwatched."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from afield_core import blocks, ops
from afield_core.dtypes import DType
from afield_core.op import Effect, Family
from afield_core.ops import creation, indexing, manipulation, views
from afield_core.ops.linalg import products
from afield_core.ops.rules.inference import with_length
from afield_core.spec import Array, Shape, Spec
from afield_service.worker.kernels import fusion, reducing, scattering, tiles
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.forecast import hidden_bytes
from afield_service.worker.ops.job import Job
from afield_service.worker.processes.kernel_helpers import KernelHelpers

# Copying an operand into a helper, or a result out of one.
_COPY_NS_PER_BYTE = 0.1
# Up to this many steps, a kernel that would mostly be copying stays out of the helper.
_STEPS_LEFT_TO_FINISH = 4


class Way(NamedTuple):
    run: Callable[[], Any]
    # On a thread of its own, so that a cancel need not wait for the current step.
    is_aside: bool = False


def choose(definition: Definition, operands: list[Any], job: Job, helpers: KernelHelpers) -> Way:
    op, cost_ns = definition.op, definition.cost_ns
    plain = Way(lambda: definition.kernel(*operands))
    if definition.is_write:
        return _write(definition, operands, job) or plain
    if op in (views.RESHAPE, views.RAVEL):
        return _reshape(definition, operands[0], job) or plain
    if op is manipulation.REPEAT_EACH:
        # The counts decide the work, and the client has not seen them.
        cost_ns += hidden_bytes(op, operands, definition.attributes) / 2
    if op.effect is Effect.VIEW or op is creation.ZEROS or cost_ns < job.step_ns / 5:
        return plain
    if op in (creation.FULL, creation.FULL_LIKE):
        return Way(lambda: _fill(definition, operands, job))
    if op is creation.EYE:
        return Way(lambda: _eye(job, **definition.attributes))
    arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
    axis: Any = definition.attributes.get("axis")
    if op is manipulation.CONCAT and axis is not None:
        return Way(lambda: _join(operands, axis, job))
    if op is manipulation.STACK and len(arrays) == len(operands):
        return Way(lambda: _join([np.expand_dims(x, axis) for x in arrays], axis, job))
    if cost_ns < job.step_ns:
        return plain._replace(is_aside=True)
    if op is products.MATMUL:
        x1, x2 = operands
        return Way(lambda: tiles.matmul(x1, x2, job), is_aside=True)
    # Nothing says how a plugin's blocks combine, nor that its kernel takes a part of its operand.
    if op.family is Family.REDUCTION and ops.is_built_in(op) and len(arrays) == len(operands) == 1:
        reduction = reducing.Reduction(definition, arrays[0], job)
        if reduction.way:
            return Way(reduction.run, is_aside=True)
    copy_ns = _COPY_NS_PER_BYTE * (definition.result_bytes + sum(x.nbytes for x in arrays))
    if copy_ns > cost_ns / 5 and cost_ns < _STEPS_LEFT_TO_FINISH * job.step_ns:
        return plain._replace(is_aside=True)
    return Way(lambda: helpers.run(definition, operands, job), is_aside=True)


def _write(definition: Definition, operands: list[Any], job: Job) -> Way | None:
    if not definition.is_large:
        return None
    if definition.op is indexing.SETITEM:
        return _assign(definition.attributes["pattern"], operands, job)
    target, *others = operands
    if definition.op.family is not Family.ELEMENTWISE or not _can_be_cut(target, *others):
        return None
    # Here, so that a cancel during a copy finds the write not yet begun.
    others = [_apart(target, x, job) for x in others]
    return Way(lambda: fusion.update(definition, target, others, job))


def _can_be_cut(target: Array, *values: Any) -> bool:
    return bool(target.ndim) and all(np.ndim(value) <= target.ndim for value in values)


def _assign(pattern: indexing.Pattern, operands: list[Any], job: Job) -> Way | None:
    target, value, *rest = operands
    if indexing.ARRAY in pattern or any(isinstance(entry, bool) for entry in pattern):
        scatter = scattering.in_blocks(target, value, rest, pattern, job)
        return Way(scatter) if scatter else None
    target = indexing.SLICE.kernel(np, target, *rest, pattern=pattern)
    if not _can_be_cut(target, value):
        return None
    value = _apart(target, value, job)
    if not isinstance(value, np.ndarray):
        scalar, value = value, np.empty((), target.dtype)
        value[()] = scalar
    return Way(lambda: blocks.copy(target, value, job.check))


def _reshape(definition: Definition, x: Array, job: Job) -> Way | None:
    """One that has to copy is a kernel like any other."""
    order = definition.attributes.get("order") or "C"
    if np.size(x) < job.step_ns / 5 or order not in ("C", "F"):
        return None
    if not hidden_bytes(definition.op, [x], definition.attributes):
        return None
    axes = range(x.ndim)[:: 1 if order == "C" else -1]
    return Way(lambda: definition.kernel(_copy(x, axes, job)))


def _copy(x: Array, order: blocks.Order, job: Job) -> Array:
    result = job.memory.empty(Spec(x.shape, x.dtype), order)
    blocks.copy(result, x, job.check)
    return result


def _apart(target: Array, value: Any, job: Job) -> Any:
    return _copy(value, blocks.order_of(value), job) if _overlap(target, value) else value


def _overlap(target: Array, value: Any) -> bool:
    """Whether one block's write could change what another block reads."""
    if not isinstance(value, np.ndarray) or not np.may_share_memory(target, value):
        return False
    return value.__array_interface__ != target.__array_interface__


def _fill(definition: Definition, operands: list[Any], job: Job) -> Array:
    *models, value = operands
    if models:
        shape, sample = models[0].shape, definition.kernel(blocks.corner(models[0]), 0)
    else:
        shape, sample = definition.attributes["shape"], None
    filling = creation.FULL.kernel(
        np, value, shape=np.shape(value)[-len(shape) :], dtype=definition.attributes["dtype"]
    )
    order = None if sample is None else blocks.order_of(sample)
    result = job.memory.empty(Spec(shape, filling.dtype), order)
    blocks.copy(result, filling, job.check)
    return result


def _eye(job: Job, *, shape: Shape, k: int, dtype: DType) -> Array:
    result = job.memory.empty(Spec(shape, dtype))
    blocks.copy(result, np.zeros((), dtype), job.check)
    np.fill_diagonal(result[max(-k, 0) :, max(k, 0) :], 1)
    return result


def _join(parts: list[Array], axis: int, job: Job) -> Array:
    sample = np.concat([blocks.corner(part) for part in parts], axis)
    shape = with_length(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    result = job.memory.empty(Spec(shape, sample.dtype), blocks.order_of(sample))
    unfilled = np.moveaxis(result, axis, 0)
    for part in parts:
        job.check()
        length = part.shape[axis]
        blocks.copy(unfilled[:length], np.moveaxis(part, axis, 0), job.check)
        unfilled = unfilled[length:]
    return result
