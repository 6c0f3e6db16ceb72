"""Between a kept tensor and its entries in the workers' tables, of which each piece has one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from afield._array.tensor import Tensor
from afield._connect.kept_writes import Queued, Tallies, Tally
from afield._dispatch import transfer
from afield._dispatch.handle import new_tensor, placed_spec
from afield._dispatch.recording import Storage, storage_of
from afield._runtime.device import Device, DeviceGroup
from afield._runtime.session import Session
from afield._runtime.stream.entries import Instruction
from afield._spread.memory import JointStorage, Memory
from afield._spread.tensor import SpreadTensor, as_given
from afield._variable.variable import Variable
from afield_core.failure import random_id
from afield_core.spec import Spec
from afield_proto import kept, limits
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb

_VARIABLE_FIELDS: tuple[Any, ...] = "name", "container"


class Item(NamedTuple):
    """A key's entries, and its tensor here."""

    entries: Sequence[pb.KeptTensor]
    # None if some of it was lost before this client came.
    tensor: Tensor | None = None
    # What `state_of` gave for the tensor.
    state: Hashable = None
    # For a spread tensor. As one more view of its memory, the twin keeps a reshape from moving
    # the pieces away from their kept ids, and has them audited.
    twin: SpreadTensor | None = None
    tally: Tally | None = None


def pieces_of(tensor: Tensor) -> list[Tensor]:
    """The tensors that its entries stand for."""
    return tensor._shown_pieces if type(tensor) is SpreadTensor else [tensor]


def is_lost(tensor: Tensor) -> bool:
    return any(piece._placed.stream.failure for piece in pieces_of(tensor))


def state_of(tensor: Tensor) -> Hashable:
    """It changes when the entries do not describe the tensor any more, as after `x.shape = ...`."""
    if type(tensor) is not SpreadTensor:
        return tensor._id
    # What a worker has told of a view's order is surer than what the next client can work out.
    has_order = tensor._strides is not None and bool(tensor._own_memory().order_so_far())
    return tensor._id, _source_written_at(tensor), has_order


def _source_written_at(x: SpreadTensor) -> int:
    storage = x._mirror and x._storage
    return 1 + max(storage.written_at, storage.touched_at) if storage else 0


class Describer:
    """Makes the entries of one client."""

    def __init__(self, session: Session) -> None:
        self._session, self._sequence = session, itertools.count(1)
        # By which the next client knows the tensors that share memory.
        self.storages = weakref.WeakKeyDictionary[Storage, int]()

    def item_for(self, key: str, tensor: Tensor) -> Item:
        """The memory of a spread tensor must be locked until the entries are queued."""
        sequence = next(self._sequence)
        entries = [self._entry(key, sequence, piece) for piece in pieces_of(tensor)]
        if type(group := tensor.device) is DeviceGroup:
            self._describe_group(group, entries[0].group)
        if type(tensor) is not SpreadTensor:
            return Item(entries, tensor, state_of(tensor))
        state, tally = state_of(tensor), self._tally_for(tensor)
        piece = pb.KeptTensor.Piece(
            count=len(entries), axis=tensor.spread_axis, memory=tally.id, writes=tally.count
        )
        codec.write_spec(tensor.shape, tensor.dtype, piece.whole)
        for piece.index, entry in enumerate(entries):
            entry.slot = entry.id
            entry.piece.CopyFrom(piece)
        self._describe_whole(tensor, entries[0].whole)
        if entries[0].ByteSize() > limits.KEPT_ENTRY_BYTES:
            raise ValueError(f"{key!r} is made of too many tensors to be kept. Keep its .copy().")
        return Item(entries, tensor, state, tensor._twin(), tally)

    def _entry(self, key: str, sequence: int, tensor: Tensor) -> pb.KeptTensor:
        plain = tensor._stub if isinstance(tensor, Variable) else tensor
        storage, spec, device = storage_of(plain), plain._spec, plain.device
        entry = pb.KeptTensor(
            key=key,
            id=limits.FIRST_KEPT_ID + random_id() % limits.FIRST_KEPT_ID,
            generation=self._session.lease.generation,
            sequence=sequence,
            worker=device._stream.info.incarnation,
            worker_name=device._stream.info.name,
            device=device._index,
            is_readonly=spec.readonly,
            is_scalar=spec.is_scalar,
            is_view=storage.owner() is not plain,
            storage=self._id_of(storage),
        )
        codec.write_spec(spec.shape, spec.dtype, entry.spec)
        if isinstance(tensor, Variable):
            name = None if tensor.name is None else str(tensor.name)[:1000]
            described = {"name": name, "container": tensor.container, "instance": tensor._instance}
            entry.variable.CopyFrom(pb.KeptTensor.Variable(**described))  # type: ignore[arg-type]
        return entry

    def _id_of(self, storage: Storage) -> int:
        return self.storages.setdefault(storage, random_id())

    def _describe_group(self, group: DeviceGroup, told: pb.KeptTensor.Group) -> None:
        told.workers.extend(each._stream.info.incarnation for each in group._devices)
        told.devices.extend(each._index for each in group._devices)
        told.spread_above = group.spread_above
        told.is_default = group is self._session.default_group()

    def _describe_whole(self, x: SpreadTensor, told: pb.KeptTensor.Whole) -> None:
        storage, memory = storage_of(x), x._own_memory()
        told.is_readonly, told.is_scalar = x._spec.readonly, x._spec.is_scalar
        told.is_view, told.is_owner = storage.owner() is not x, x._strides is None
        told.storages.extend(map(self._id_of, storage.parts or [storage]))
        told.owner_shape.extend(memory.shape)
        told.owner_itemsize = memory.itemsize
        if memory.axis is not None:
            told.owner_axis = memory.axis
        told.order.extend(memory.order_so_far())
        told.strides.extend(itertools.chain.from_iterable(x._strides or ()))

    def _tally_for(self, x: SpreadTensor) -> Tally:
        tally = Tallies.of(x._own_memory()).own.setdefault(_source_written_at(x), Tally())
        tally.streams.update(piece._placed.stream for piece in pieces_of(x))
        source = x
        while mirror := getattr(source, "_mirror", None):
            source = mirror.source
        if source is not x and type(source) is SpreadTensor:
            with (memory := source._own_memory()).lock:
                Tallies.of(memory).of_mirrors.add(tally)
        return tally


class Adoption:
    """Makes tensors of what a name's earlier holders have left. It waits for none of their work."""

    def __init__(self, session: Session, describer: Describer) -> None:
        self._session, self._describer = session, describer
        self._storages: dict[int, Storage] = {}
        self._variables: dict[int, Variable] = {}
        self._memories: dict[int, tuple[Memory, Tally]] = {}

    def items_for(self, values: dict[str, list[pb.KeptTensor]]) -> dict[str, Item]:
        for entry in itertools.chain.from_iterable(values.values()):
            stream = self._session.workers.find(entry.worker)
            if not stream or stream.failure:
                entry.loss = entry.loss or "it has just left the cluster"
        items = {key: self._item(value) for key, value in values.items()}
        spread = [item for item in items.values() if item.twin is not None]
        torn = kept.torn(values.values())
        self._fail([item for item in spread if item.entries[0].piece.memory in torn])
        return {
            key: item if item.tensor is None else item._replace(state=state_of(item.tensor))
            for key, item in items.items()
        }

    def _item(self, entries: list[pb.KeptTensor]) -> Item:
        first = entries[0]
        if kept.loss_of(entries):
            return Item(entries)
        if first.piece.count:
            return self._spread(entries)
        device = self._device(first.worker, first.device)
        if first.HasField("group"):
            device = self._group(first.group, first=device)
        if not first.HasField("variable"):
            return Item(entries, self._tensor(first, device))
        # A tape knows a variable by its handle, so there must be just one.
        if first.storage not in self._variables:
            told, stub = first.variable, self._tensor(first, device)
            name, container = (
                getattr(told, x) if told.HasField(x) else None for x in _VARIABLE_FIELDS
            )
            self._variables[first.storage] = Variable._of_stub(name, container, stub, told.instance)
        return Item(entries, self._variables[first.storage])

    def _device(self, worker: int, index: int) -> Device:
        stream = self._session.workers.find(worker)
        assert stream
        return stream.worker.devices[index]

    def _group(self, told: pb.KeptTensor.Group, first: Device | None = None) -> DeviceGroup:
        """Without the members that are lost. A whole tensor needs its device to be the `first`."""
        members = [
            stream.worker.devices[index]
            for worker, index in zip(told.workers, told.devices, strict=True)
            if (stream := self._session.workers.find(worker)) and not stream.failure
        ]
        usual = self._session.first_devices()
        # A worker that joined late was last then, and has its place by name now.
        is_usual = told.is_default and set(members) == set(usual) and first in (None, usual[0])
        if first and first not in members:
            members.insert(0, first)
        return DeviceGroup(usual if is_usual or not members else members, told.spread_above)

    def _tensor(self, entry: pb.KeptTensor, device: Device) -> Tensor:
        spec = codec.read_spec(entry.spec)
        spec = spec._replace(readonly=entry.is_readonly, is_scalar=entry.is_scalar)
        device._stream.prepare()
        tensor = new_tensor(placed_spec(spec, device))
        device._stream.put(Instruction((pb.ALIAS, tensor._id, entry.id)))
        self._attach(tensor, self._storage(entry.storage), is_view=entry.is_view)
        return tensor

    def _storage(self, storage_id: int) -> Storage:
        if storage := self._storages.get(storage_id):
            storage.has_views = True
            return storage
        storage = self._storages[storage_id] = _without_owner(Storage())
        self._describer.storages[storage] = storage_id
        return storage

    def _attach(self, tensor: Tensor, storage: Storage, *, is_view: bool) -> None:
        if is_view:
            storage.has_views = True
        elif storage.owner() is None:
            storage.owner = weakref.ref(tensor)
        tensor._storage = storage

    def _spread(self, entries: list[pb.KeptTensor]) -> Item:
        piece, told = entries[0].piece, entries[0].whole
        pieces = [self._tensor(x, self._device(x.worker, x.device)) for x in entries]
        axis = piece.axis if piece.HasField("axis") else None
        x = as_given(pieces, axis, self._group(entries[0].group))
        x._set_spec(x._spec._replace(readonly=told.is_readonly, is_scalar=told.is_scalar))
        parts = list(map(self._storage, told.storages))
        storage = _without_owner(JointStorage(parts)) if len(parts) > 1 else parts[0]
        self._attach(x, storage, is_view=told.is_view)
        if piece.memory not in self._memories:
            self._memories[piece.memory] = self._new_memory(piece.memory, told)
        memory, tally = self._memories[piece.memory]
        x._memory, memory.views[id(x)] = memory, x
        if not told.is_owner:
            x._strides = tuple(zip(told.strides[::2], told.strides[1::2], strict=True))
        memory.order = memory.order or tuple(told.order) or None
        tally.count = max(tally.count, *(entry.piece.writes for entry in entries))
        tally.streams.update(each._placed.stream for each in pieces)
        return Item(entries, x, None, x._twin(), tally)

    def _new_memory(self, memory_id: int, told: pb.KeptTensor.Whole) -> tuple[Memory, Tally]:
        owner: Any = Spec(tuple(told.owner_shape), np.dtype(f"V{told.owner_itemsize}"))
        axis = told.owner_axis if told.HasField("owner_axis") else None
        memory, tally = Memory(owner, axis, self._session.failures), Tally(memory_id)
        # Other keys may hold its pieces.
        memory.is_shared = True
        memory.distrust()
        Tallies.of(memory).own[0] = tally
        return memory, tally

    def _fail(self, torn: list[Item]) -> None:
        """The workers then remember it, as they do a failed write, and the counts agree again."""
        pieces = [x for item in torn if item.twin is not None for x in item.twin._pieces]
        changes: Queued = [
            (x._placed.stream, Instruction((pb.SETTLE, x._id, kept.TORN))) for x in pieces
        ]
        for tally in {item.tally for item in torn if item.tally}:
            changes += tally.rise(is_whole=True)
        transfer.put_together(changes)


def _without_owner(storage: Storage) -> Storage:
    """The owner of a view's memory may not have been kept."""
    storage.owner = weakref.ref(Storage())  # type: ignore[arg-type]
    return storage
