"""The variables in named containers, which belong to the cluster and not to a context."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from afield_core import safetensors
from afield_core.op import Op
from afield_core.ops import stateful, variables
from afield_core.ops.variables import Cell, Location
from afield_core.spec import Array
from afield_proto.encoding import codec
from afield_proto.v1.cluster_pb2 import Holding, NameRequest, Values
from afield_service.backends.device import Device
from afield_service.backends.resident import fetched
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.state.held_names import HeldNames
from afield_service.worker.state.memory import TENSOR_OVERHEAD_BYTES, Account, Memory
from afield_service.worker.state.store import Store

_CHUNK_BYTES = 2**20


def exported(value: Array) -> Iterator[Values]:
    """Its bytes as a checkpoint has them."""
    raw = safetensors.encode(fetched(value)).reshape(-1).view(np.uint8)
    for start in range(0, len(raw), _CHUNK_BYTES):
        yield Values(data=raw[start : start + _CHUNK_BYTES].tobytes())


class _Variable(NamedTuple):
    """A named variable's cell, its device's index, and the store that counts its memory."""

    cell: Cell
    device: int
    store: Store

    def drop(self) -> None:
        self.store.release(id(self.cell))
        self.cell.delete()


class SharedVariables:
    """Makes, finds, deletes and exports the named variables that this worker holds.

    afield-kernel threads make them one at a time under `_lock`, since they share one account.
    `HeldNames` locks the rest.
    """

    def __init__(self, memory: Memory, names: HeldNames, devices: Sequence[Device]) -> None:
        self._names, self._devices = names, devices
        self._store = Store(counts_shared=True)
        self._account = Account(
            memory, self._store, "variables in containers", own="variables in containers hold"
        )
        self._lock = threading.Lock()
        self.kernels: dict[Op, Callable[..., Any]] = {
            stateful.LOOK_UP_VARIABLE: self._look_up,
            stateful.DELETE_VARIABLE: self._delete,
        }

    def export(self, instances: Iterable[int]) -> Iterator[Values]:
        """Their values as of one moment, as a checkpoint has them. A deleted one ends it."""
        held = [self._names.get(instance) for instance in instances]
        if all(isinstance(each, _Variable) for each in held):
            for value in variables.snapshot(each.cell for each in held):
                yield from exported(value)

    def _look_up(self, env: KernelEnv, *initial: Array, container: str, name: str) -> list[Array]:
        """A stub, which is valid if it is here, and its location. With a value, it is made."""
        wanted = Holding(container=container, name=name)
        if initial:
            holder, shared = self._create(env, wanted, *initial)
        else:
            holder, shared = self._names.ask(NameRequest.FIND, wanted, env.check)
        spec = codec.read_spec(holder.spec) if holder.worker else None
        stub = np.asarray(shared.cell) if shared else np.asarray(False)
        location = Location(holder.worker, holder.instance, shared.device if shared else 0, spec)
        return [stub, location.encode()]

    def _create(self, env: KernelEnv, wanted: Holding, initial: Array) -> tuple[Holding, Any]:
        """It is whole before its name is claimed, so no failure leaves a name without a value."""
        label = f"{wanted.name!r} in container {wanted.container!r}"
        with self._lock:
            self._account.reserve(initial.nbytes + TENSOR_OVERHEAD_BYTES + len(label))
            try:
                cell = Cell.holding(initial)
                cell.value, cell.shared_as = env.device.place(cell.value), label
                self._store.put(id(cell), cell)
            finally:
                self._account.settle()
        codec.write_spec(initial.shape, initial.dtype, wanted.spec)
        candidate, shared = _Variable(cell, self._devices.index(env.device), self._store), None
        try:
            holder, shared = self._names.ask(NameRequest.CLAIM, wanted, env.check, candidate)
        finally:
            if shared is not candidate:
                candidate.drop()
        return holder, shared

    def _delete(self, env: KernelEnv, *, container: str, name: str, instance: int) -> Array:
        """Gives the worker that has to do it, or 0. An instance of 0 stands for any."""
        wanted = Holding(container=container, name=name, instance=instance)
        holder, shared = self._names.ask(NameRequest.DISCARD, wanted, env.check)
        if shared:
            self._names.release(holder.instance)
        return np.asarray(0 if shared else holder.worker, np.int64)
