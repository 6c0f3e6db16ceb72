"""`Kept`, the mapping of the tensors that a named context keeps for its next client."""

from __future__ import annotations

import itertools
import operator
import threading
import weakref
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._dispatch import placement
from afield._dispatch.handle import new_tensor, placed_spec
from afield._dispatch.recording import Storage, storage_of
from afield._runtime import ambient_state, waiting
from afield._runtime.session import Session
from afield._runtime.stream.entries import Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield._variable.variable import Variable
from afield_core.errors import TracingError, WorkerLostError, WrongContextError
from afield_core.failure import key_error, random_id
from afield_proto import kept, limits
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import UnkeepRequest

_KEYS_LISTED = 30
_PACKING_S = 1.0
_VARIABLE_FIELDS: tuple[Any, ...] = "name", "container"


class _Item(NamedTuple):
    """A key's entry in its worker's table, and its tensor here."""

    entry: pb.KeptTensor
    # None if its worker was lost before this client came.
    tensor: Tensor | None
    # The id that the tensor had. A new shape in place gives it another.
    tensor_id: int = 0


class Kept(MutableMapping[str, Tensor]):
    """The tensors that outlive this client. Whoever connects under its name next finds them.

    A change has reached the workers when it returns. It does not wait for the work before it.
    Threads make their changes one at a time, under `_lock`.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, threading.RLock()
        self._items: dict[str, _Item] = {}
        # Entries that no key stands for any more, and that their workers may still have.
        self._leftovers: list[pb.KeptTensor] = []
        self._sequence = itertools.count(1)
        # By which the next client knows the tensors that share memory.
        self._storages = weakref.WeakKeyDictionary[Storage, int]()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._items))

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __getitem__(self, key: str) -> Tensor:
        entry, tensor, _ = self._item(key)
        if tensor is None:
            raise WorkerLostError(
                f"the kept tensor {key!r} was on worker {entry.worker_name}, which is lost: "
                f"{entry.loss}. Make it again, or delete it with `del ctx.kept[{key!r}]`."
            )
        return tensor

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        with self._lock:
            self._item(key)
            self._delete([key])

    def __repr__(self) -> str:
        """It reads no values."""
        described = (
            f"{key!r}: {x.spec.dtype}{list(x.spec.shape)}" + " (lost)" * bool(x.loss)
            for key, (x, _, _) in self._items.copy().items()
        )
        return f"<afield.Kept {{{', '.join(described)}}}>"

    def clear(self) -> None:
        with self._lock:
            self._delete(list(self._items))

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Keep several with one wait. Arrays and numbers become tensors."""
        given = dict(other, **more)
        self._require_fit(given)
        self._keep({key: self._as_tensor(value) for key, value in given.items()})

    def _keep(self, tensors: dict[str, Tensor]) -> None:
        with self._lock:
            streams = {tensor._placed.stream for tensor in tensors.values()}
            for stream in streams:
                stream.prepare()
            # Or a crash could replace a whole tensor with one that lacks another worker's part.
            running = self._session.workers.running
            self._await_arrival(running if len(running) > 1 else [])
            earlier = {key: self._items.get(key) for key in tensors}
            try:
                for key, tensor in tensors.items():
                    entry, old = self._describe(key, tensor), earlier[key]
                    words: tuple[int, ...] = pb.ALIAS, entry.id, tensor._id
                    if old and old.entry.worker == entry.worker:
                        words += (-old.entry.id,)
                    change = Instruction(words, envelope=pb.Envelope(kept_tensors=[entry]))
                    item = {key: _Item(entry, tensor, tensor._id)}
                    # One call into C, so that Ctrl-C cannot come between the two tables.
                    steps: Any = self._items.update, tensor._placed.stream.put
                    list(map(operator.call, steps, (item, change)))
                self._await_arrival(streams)
            finally:
                self._note_moves(earlier)
            self._remove_leftovers()
            for stream in streams:
                stream.require_usable()

    def _note_moves(self, earlier: dict[str, _Item | None]) -> None:
        """A key that is on two workers now leaves the old one, unless the new one is lost."""
        for key, old in earlier.items():
            new = self._items.get(key)
            if old and new and old.entry.worker != new.entry.worker:
                if new.tensor is not None and new.tensor._placed.stream.failure:
                    self._items[key], old = old, new
                self._leftovers.append(old.entry)

    def _adopt(self, entries: Sequence[pb.KeptTensor]) -> None:
        """Take over what the name's earlier holders have left. It waits for none of their work."""
        latest, storages = kept.latest(entries), dict[int, Storage]()
        with ambient_state.changed(scope=None):
            for key, entry in latest.items():
                stream = self._session.workers.find(entry.worker)
                if stream and not (entry.loss or stream.failure):
                    tensor = self._tensor_for(entry, stream, storages)
                    self._items[key] = _Item(entry, tensor, tensor._id)
                else:
                    entry.loss = entry.loss or "it has just left the cluster"
                    self._items[key] = _Item(entry, None)
            self._leftovers += [x for x in entries if x.id != latest[x.key].id]
            self._remove_leftovers()

    def _hand_over(self, timeout_s: float | None) -> bool:
        """Before the context closes: send all of its queued work. False if that took too long."""
        reshaped = {
            key: tensor
            for key, (_, tensor, tensor_id) in self._items.copy().items()
            if tensor is not None and tensor._id != tensor_id and not tensor._placed.stream.failure
        }
        if (reshaped or self._leftovers) and timeout_s is None:
            with ambient_state.changed(scope=None):
                self._keep(reshaped)
        running = self._session.workers.running
        is_packed = waiting.block([stream.force_flush() for stream in running], (), _PACKING_S)
        # With nothing to send, a line that is down must not hold up the program's end.
        if is_packed and not any(stream.may_have_ops_left for stream in running):
            return True
        return waiting.block([x.ask_receipt(is_forced=True) for x in running], (), timeout_s)

    @property
    def _live_count(self) -> int:
        tensors = (item.tensor for item in self._items.copy().values())
        return sum(x is not None and not x._placed.stream.failure for x in tensors)

    def _has_other(self, key: str, tensor: object, *, only_own: bool = False) -> bool:
        """With `only_own`, what earlier holders have left does not count."""
        if (item := self._items.get(key)) is None or item.tensor is tensor:
            return False
        return not only_own or item.entry.generation == self._session.lease.generation

    def _item(self, key: str) -> _Item:
        if item := self._items.get(key):
            return item
        keys = list(self._items)
        listed = ", ".join(map(repr, keys[:_KEYS_LISTED])) or "nothing"
        if more := len(keys[_KEYS_LISTED:]):
            listed += f" and {more} more"
        name = self._session.lease.name
        whose = f"context {name!r}" if name else "a context without a name"
        raise key_error(f"{key!r:.120} is not kept: {whose} keeps {listed}")

    def _require_fit(self, keys: Iterable[object]) -> None:
        self._session.require_open()
        if not self._session.lease.name:
            raise ValueError(
                'only a named context keeps tensors. Open one with af.connect(..., name="NAME").'
            )
        if ambient_state.current.get().trace:
            raise TracingError("a tensor cannot be kept inside af.function. Return it instead.")
        for key in keys:
            if not limits.is_name(key):
                kind = ValueError if isinstance(key, str) else TypeError
                raise kind(f"a key is {limits.NAME_RULE}, not {key!r:.120}")
        if len({*self._items, *keys}) > limits.KEPT_TENSORS:
            raise ValueError(
                f"a context keeps at most {limits.KEPT_TENSORS} tensors. Stack or delete some."
            )

    def _as_tensor(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            device = placement.for_new_tensor(None)
            if device._session is not self._session and (live := self._session.workers.live):
                device = live[0].worker.devices[0]
            value = xp.asarray(value, device=device)
        tensor: Tensor = value
        if tensor.device._session is not self._session:
            raise WrongContextError(
                "a context keeps only its own tensors, and this is another's. Keep its .numpy()."
            )
        return tensor

    def _describe(self, key: str, tensor: Tensor) -> pb.KeptTensor:
        plain = tensor._stub if isinstance(tensor, Variable) else tensor
        storage, spec, device = storage_of(plain), plain._spec, plain.device
        entry = pb.KeptTensor(
            key=key,
            id=limits.FIRST_KEPT_ID + random_id() % limits.FIRST_KEPT_ID,
            generation=self._session.lease.generation,
            sequence=next(self._sequence),
            worker=device._stream.info.incarnation,
            worker_name=device._stream.info.name,
            device=device._index,
            is_readonly=spec.readonly,
            is_scalar=spec.is_scalar,
            is_view=storage.owner() is not plain,
            storage=self._storages.setdefault(storage, random_id()),
        )
        codec.write_spec(spec.shape, spec.dtype, entry.spec)
        if isinstance(tensor, Variable):
            name = None if tensor.name is None else str(tensor.name)[:1000]
            described = {"name": name, "container": tensor.container, "instance": tensor._instance}
            entry.variable.CopyFrom(pb.KeptTensor.Variable(**described))  # type: ignore[arg-type]
        return entry

    def _tensor_for(
        self, entry: pb.KeptTensor, stream: WorkerStream, storages: dict[int, Storage]
    ) -> Tensor:
        is_variable = entry.HasField("variable")
        for other in self._items.values() if is_variable else ():
            # A tape knows a variable by its handle, so there must be just one.
            if other.entry.storage == entry.storage and isinstance(other.tensor, Variable):
                return other.tensor
        spec = codec.read_spec(entry.spec)
        spec = spec._replace(readonly=entry.is_readonly, is_scalar=entry.is_scalar)
        stream.prepare()
        tensor = new_tensor(placed_spec(spec, stream.worker.devices[entry.device]))
        stream.put(Instruction((pb.ALIAS, tensor._id, entry.id)))
        if (storage := storages.get(entry.storage)) is None:
            storage = storages[entry.storage] = Storage()
            self._storages[storage] = entry.storage
            # The owner of a view's memory may not have been kept.
            storage.owner = weakref.ref(Storage())  # type: ignore[arg-type]
        else:
            storage.has_views = True
        if entry.is_view:
            storage.has_views = True
        elif storage.owner() is None:
            storage.owner = weakref.ref(tensor)
        tensor._storage = storage
        if not is_variable:
            return tensor
        told = entry.variable
        name, container = (getattr(told, x) if told.HasField(x) else None for x in _VARIABLE_FIELDS)
        return Variable._of_stub(name, container, tensor, told.instance)

    def _delete(self, keys: list[str]) -> None:
        self._session.require_open()
        # First, or a crash could leave an older value in the key's place.
        self._remove_leftovers()
        self._leftovers += [self._items.pop(key).entry for key in keys]
        self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        """Take them out of their workers' tables. After Ctrl-C, the next change does that."""
        session = self._session
        streams = {x.worker: session.workers.find(x.worker) for x in self._leftovers}
        for entry in self._leftovers:
            stream, item = streams[entry.worker], self._items.get(entry.key)
            if stream and not stream.failure:
                if not stream.is_started:
                    stream.prepare()
                # The key may have come back to that worker meanwhile.
                is_back = item and item.entry.worker == entry.worker
                change = pb.Envelope(kept_tensors=[] if is_back else [pb.KeptTensor(key=entry.key)])
                stream.put(Instruction((-entry.id,), envelope=change))
        self._await_arrival(filter(None, streams.values()))
        failed = {worker for worker, stream in streams.items() if not stream or stream.failure}
        if unreached := [x for x in self._leftovers if x.worker in failed]:
            request = UnkeepRequest(lease=session.lease, tensors=unreached)
            deadline_s = session.route.cluster_deadline_s
            session._coordinator.call_with_retries("Unkeep", request, deadline_s)
        self._leftovers.clear()

    def _await_arrival(self, streams: Iterable[WorkerStream]) -> None:
        waiting.block([stream.ask_receipt() for stream in streams], (), None)
        self._session.require_open()
