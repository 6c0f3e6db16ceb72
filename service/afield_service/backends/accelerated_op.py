"""Runs an op on an accelerator: as a view, by the device's own kernel, or by NumPy on the host."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from afield_core import blocks, ops
from afield_core.op import Effect, Op
from afield_core.ops import elementwise, random, views
from afield_core.ops.layout import ON_LAYOUTS
from afield_core.spec import Spec
from afield_service.backends.aliasing import may_overlap_itself, ravels_in_place, reshapes_in_place
from afield_service.backends.call import Call, Expected
from afield_service.backends.resident import Resident, dense_layout, fetched, is_layout, offset_of

if TYPE_CHECKING:
    from afield_service.backends.accelerator import Accelerator

# A client's definition serves operands of one shape and dtype, so only their strides vary.
_SIGNATURES_KEPT = 8


class AcceleratedOp:
    """The kernel of one op, with its attributes, on one accelerator.

    The few ops that are named here are about storage and layout, which afield keeps for every
    backend. Making them fields of `Op` would put the devices' methods into the core.

    afield-executor and afield-kernel call it. Its caches can be rebuilt, so there is no lock.
    """

    def __init__(self, device: Accelerator, op: Op, attributes: Mapping[str, Any]) -> None:
        self._device, self._op, self._attributes = device, op, attributes
        self._by_numpy = functools.partial(op.kernel, np, **attributes)
        self._expected: dict[Hashable, Expected] = {}

    def __call__(
        self,
        *operands: Any,
        check: blocks.Check = lambda: None,
        on_host: Callable[..., Any] | None = None,
    ) -> Any:
        """`on_host` runs the op on NumPy arrays, where its plain kernel would not do."""
        op, device = self._op, self._device
        if op.on_variables:
            return op.kernel(self._variable_namespace, *operands, **self._attributes)
        if op.effect is not Effect.FRESH and type(operands[0]) is not Resident:
            # A variable's stub or a function's pending results, which stay on the host.
            return self._by_numpy(*map(fetched, operands))
        if op in ON_LAYOUTS:
            return self._on_layouts(*operands)
        if op.effect is Effect.VIEW:
            return self._view(*operands)
        if op is elementwise.COPY and type(operands[0]) is Resident:
            return self._copy(operands[0])
        if op.effect is not Effect.FRESH and operands[0].base.owner is not device:
            raise ValueError(f"a write must run on {operands[0].base.owner.name}, by its target")
        if op.effect in (Effect.UPDATE, Effect.ASSIGN) and may_overlap_itself(operands[0].layout):
            return self._write_overlapping(*operands)
        with contextlib.suppress(NotImplementedError):
            here = [device.own(operand) for operand in operands]
            return device.compute(Call(op, self._attributes, self._expect(here), check), here)
        return self._through_host(operands, on_host or self._by_numpy)

    @functools.cached_property
    def _variable_namespace(self) -> _VariableNamespace:
        return _VariableNamespace(self._device)

    def _expect(self, operands: list[Any]) -> Expected:
        signature = tuple(
            [(x.dtype, x.shape, x.strides) if type(x) is Resident else _kind(x) for x in operands]
        )
        expected = self._expected.get(signature)
        if expected is None:
            if len(self._expected) >= _SIGNATURES_KEPT:
                self._expected.clear()
            expected = self._expected[signature] = Expected(self._op, self._attributes, operands)
        return expected

    def _through_host(self, operands: tuple[Any, ...], run: Callable[..., Any]) -> list[Resident]:
        device, arrays = self._device, [_fetched_alike(operand) for operand in operands]
        returned = run(*arrays)
        if self._op.effect in (Effect.UPDATE, Effect.ASSIGN):
            if arrays[0].size:
                device.copy(operands[0], device.place(arrays[0]))
            return []
        several = returned if isinstance(returned, list | tuple) else [returned]
        return [device.place(np.asarray(each)) for each in several]

    def _write_overlapping(self, target: Resident, *others: Any) -> list[Resident]:
        """A device writes in no set order, so NumPy writes to a copy of the whole storage."""
        whole = target.viewed(dense_layout(Spec(target.base.shape, target.base.dtype)))
        memory, offset = whole.fetch(), offset_of(target.layout)
        view = np.ndarray(target.shape, target.dtype, memory, offset, target.strides)
        self._by_numpy(view, *[view if x is target else fetched(x) for x in others])
        self._device.copy(whole, self._device.place(memory))
        return []

    def _copy(self, x: Resident) -> Resident:
        order = self._attributes["order"]
        if order in ("A", "a"):
            order = "F" if x.layout.flags.fnc else "C"
        sample = np.copy(blocks.corner(x.layout), order)
        return self._device.copy_of(x, blocks.order_of(sample))

    def _on_layouts(self, *operands: Any) -> Any:
        found = self._by_numpy(*[x.in_storage() if type(x) is Resident else x for x in operands])
        if self._op.effect is not Effect.VIEW:
            return [self._device.place(np.asarray(found))]
        if any(step % found.itemsize for step in (offset_of(found), *found.strides)):
            raise NotImplementedError(f"{self._device.name} has no views of unaligned elements")
        return operands[0].viewed(found)

    def _view(self, x: Resident, *others: Any) -> Any:
        op, device = self._op, self._device
        if op is random.ADVANCE:
            self._expect([x, *others])
            device.copy(x, others[0])
            return x[...]
        if not ops.is_built_in(op):
            raise NotImplementedError(
                f"{op.name} is a plugin's view, and those need --backend numpy"
            )
        if op is views.RESHAPE and not reshapes_in_place(x.layout, self._attributes["shape"]):
            x = device.copy_of(x, None)
        elif op is views.RAVEL and not ravels_in_place(x.layout, self._attributes["order"]):
            return self._ravel_copy(x)
        layout = self._by_numpy(x.layout, *map(fetched, others))
        if is_layout(layout):
            return x.viewed(layout)
        if op is views.IMAG:
            # That of a real tensor is a new array of zeros.
            return device.place(layout)
        return self._through_host((x, *others), self._by_numpy)

    def _ravel_copy(self, x: Resident) -> Any:
        order = (self._attributes["order"] or "C").upper()
        if order == "K":
            # It aliases whatever some transposition makes contiguous.
            transposed = x.layout.transpose(blocks.order_of(x.layout))
            if not transposed.flags.c_contiguous:
                return self._through_host((x,), self._by_numpy)
            return x.viewed(transposed.ravel())
        x = self._device.copy_of(x.viewed(x.layout.T) if order == "F" else x, None)
        return x.viewed(x.layout.ravel())


def _fetched_alike(operand: Any) -> Any:
    """Some of NumPy's kernels give Fortran order only for an operand that has no gaps."""
    array = fetched(operand)
    if array is operand or operand.layout.flags.f_contiguous or not array.flags.fnc:
        return array
    gapped = np.empty((len(array) + 1, *array.shape[1:]), array.dtype, "F")[:-1]
    gapped[...] = array
    return gapped


def _kind(scalar: Any) -> object:
    """All that inference may know of it."""
    if isinstance(scalar, int | np.integer):
        return type(scalar), scalar < 0, int(scalar if scalar >= 0 else ~scalar).bit_length()
    return type(scalar)


class _VariableNamespace:
    """The part of NumPy's namespace that the ops on variables use."""

    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self._ops: dict[Hashable, AcceleratedOp] = {}

    def run(self, op: Op, *operands: Any, **attributes: Any) -> Any:
        key = op, *attributes.values()
        if key not in self._ops:
            self._ops[key] = AcceleratedOp(self._device, op, attributes)
        results = self._ops[key](*operands)
        return results[0] if isinstance(results, list) and results else results

    def copy(self, x: Any, order: str) -> Any:
        here = self._device.own(x if type(x) is Resident else np.asarray(x))
        return self.run(elementwise.COPY, here, order=order)

    def empty_like(self, x: Resident) -> Resident:
        return self._device.empty(Spec(x.shape, x.dtype), blocks.order_of(x.layout))
