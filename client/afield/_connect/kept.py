"""`Kept`, the mapping of the tensors that a named context keeps for its next client."""

from __future__ import annotations

import collections
import contextlib
import operator
import threading
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._connect.kept_entries import (
    Adoption,
    Describer,
    Item,
    is_lost,
    pieces_of,
    state_of,
)
from afield._dispatch import placement
from afield._runtime import ambient_state, waiting
from afield._runtime.session import Session
from afield._runtime.stream.entries import Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield._spread.memory import UNAUDITED
from afield._spread.tensor import SpreadTensor, unseen
from afield_core import awake
from afield_core.errors import AfieldError, TracingError, WorkerLostError, WrongContextError
from afield_core.failure import key_error
from afield_proto import kept, limits
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import UnkeepRequest

_KEYS_LISTED = 30
_PACKING_S = 1.0
_AUDITING_S = 1.0


class Kept(MutableMapping[str, Tensor]):
    """The tensors that outlive this client. Whoever connects under its name next finds them.

    A change has reached the workers when it returns. It does not wait for the work before it.
    Threads make their changes one at a time, under `_lock`.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, threading.RLock()
        self._items: dict[str, Item] = {}
        # Entries that no key stands for any more, and that their workers may still have.
        self._leftovers: list[pb.KeptTensor] = []
        self._describer = Describer(session)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._items))

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __getitem__(self, key: str) -> Tensor:
        entries, tensor = self._item(key)[:2]
        if tensor is not None:
            return tensor
        if lost := next((x for x in entries if x.loss), None):
            where = "had a piece" if lost.piece.count > 1 else "was"
            what = f"{where} on worker {lost.worker_name}, which is lost: {lost.loss}"
        else:
            count = entries[0].piece.count
            what = f"has only {len(entries)} of its {count} pieces: {kept.loss_of(entries)}"
        raise WorkerLostError(
            f"the kept tensor {key!r} {what}. Make it again, or delete it with "
            f"`del ctx.kept[{key!r}]`."
        )

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        with self._lock:
            self._item(key)
            self._delete([key])

    def __repr__(self) -> str:
        """It reads no values."""
        described = []
        for key, item in self._items.copy().items():
            spec, state = kept.spec_of(item.entries[0]), " (lost)" * (item.tensor is None)
            described.append(f"{key!r}: {spec.dtype}{list(spec.shape)}{state}")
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
            for tensor in tensors.values():
                if type(tensor) is SpreadTensor and tensor._mirror:
                    with unseen():
                        tensor._refresh()
                if type(tensor) is SpreadTensor and tensor._strides is not None:
                    tensor._own_memory().secure_order()
            pieces = [piece for tensor in tensors.values() for piece in pieces_of(tensor)]
            streams = collections.Counter(piece._placed.stream for piece in pieces)
            self._require_room(streams)
            for stream in streams:
                stream.prepare()
            # Or a crash could replace a whole tensor with one that lacks another worker's part.
            running = self._session.workers.running
            self._await_arrival(running if len(running) > 1 else [])
            earlier = {key: self._items.get(key) for key in tensors}
            try:
                for key, tensor in tensors.items():
                    with contextlib.ExitStack() as stack:
                        if type(tensor) is SpreadTensor:
                            stack.enter_context(tensor._own_memory().lock)
                        self._queue(key, tensor)
                self._await_arrival(streams)
            finally:
                self._note_moves(earlier)
            self._remove_leftovers()
            for stream in streams:
                stream.require_usable()

    def _queue(self, key: str, tensor: Tensor) -> None:
        item, old = self._describer.item_for(key, tensor), self._items.get(key)
        steps: list[Any] = [self._items.update]
        changes: list[Any] = [{key: item}]
        for entry, piece in zip(item.entries, pieces_of(tensor), strict=True):
            words: tuple[int, ...] = pb.ALIAS, entry.id, piece._id
            if old and _is_replaced(old.entries[0], item):
                words += (-old.entries[0].id,)
            steps.append(piece._placed.stream.put)
            changes.append(Instruction(words, envelope=pb.Envelope(kept_tensors=[entry])))
        # One call into C, so that Ctrl-C cannot come between the tables.
        list(map(operator.call, steps, changes))

    def _note_moves(self, earlier: dict[str, Item | None]) -> None:
        """A key that has two values now gives up the old one, unless the new one is lost."""
        for key, old in earlier.items():
            new = self._items.get(key)
            if old and new and new is not old and not _is_replaced(old.entries[0], new):
                if new.tensor is not None and is_lost(new.tensor):
                    self._items[key], old = old, new
                self._leftovers += old.entries

    def _adopt(self, entries: Sequence[pb.KeptTensor]) -> None:
        """Take over what the name's earlier holders have left. It waits for none of their work."""
        with ambient_state.changed(scope=None, device=None, tapes=(), trace=None):
            self._items = Adoption(self._session, self._describer).items_for(kept.values(entries))
            chosen = {x.id for item in self._items.values() for x in item.entries}
            self._leftovers += [x for x in entries if x.id not in chosen]
            self._remove_leftovers()

    def _hand_over(self, timeout_s: float | None) -> bool:
        """Before the context closes: send all of its queued work. False if that took too long."""
        items, has_news = self._items.copy(), False
        if timeout_s is None:
            with ambient_state.changed(scope=self._session.scopes.uncancellable, tapes=()):
                has_news = _audit(items.values())
                changed = {
                    key: tensor
                    for key, (_, tensor, state, *_) in items.items()
                    if tensor is not None and state_of(tensor) != state and not is_lost(tensor)
                }
                if changed or self._leftovers:
                    self._keep(changed)
        has_news |= any(item.tally and item.tally.has_risen for item in items.values())
        running = self._session.workers.running
        is_packed = waiting.block([stream.force_flush() for stream in running], (), _PACKING_S)
        # With nothing to send, a line that is down must not hold up the program's end.
        if is_packed and not (has_news or any(stream.may_have_ops_left for stream in running)):
            return True
        return waiting.block([x.ask_receipt(is_forced=True) for x in running], (), timeout_s)

    @property
    def _live_count(self) -> int:
        """The entries on the workers that this client uses."""
        workers = {stream.info.incarnation for stream in self._session.workers.running}
        items = self._items.copy().values()
        return sum(entry.worker in workers for item in items for entry in item.entries)

    def _has_other(self, key: str, tensor: object, *, only_own: bool = False) -> bool:
        """With `only_own`, what earlier holders have left does not count."""
        if (item := self._items.get(key)) is None or item.tensor is tensor:
            return False
        return not only_own or item.entries[0].generation == self._session.lease.generation

    def _item(self, key: str) -> Item:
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

    def _require_room(self, more: collections.Counter[WorkerStream]) -> None:
        held = [item.entries for item in self._items.values()] + [self._leftovers]
        if sum(map(len, held)) + more.total() <= limits.KEPT_ENTRIES:
            return
        counts = collections.Counter(x.worker for entries in held for x in entries)
        if any(counts[x.info.incarnation] + n > limits.KEPT_ENTRIES for x, n in more.items()):
            raise ValueError(
                f"a context keeps at most {limits.KEPT_ENTRIES} pieces on a worker, with those "
                "that are being replaced. Delete some tensors first."
            )

    def _as_tensor(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            device = placement.for_new_tensor(None)
            if device._session is not self._session and self._session.workers.live:
                device = self._session.default_device()
            value = xp.asarray(value, device=device)
        tensor: Tensor = value
        if tensor.device._session is not self._session:
            raise WrongContextError(
                "a context keeps only its own tensors, and this is another's. Keep its .numpy()."
            )
        return tensor

    def _delete(self, keys: list[str]) -> None:
        self._session.require_open()
        # First, or a crash could leave an older value in the key's place.
        self._remove_leftovers()
        self._leftovers += [x for key in keys for x in self._items.pop(key).entries]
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
                is_back = item and _is_replaced(entry, item)
                change = pb.Envelope(kept_tensors=[] if is_back else [kept.removal_of(entry)])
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


def _is_replaced(entry: pb.KeptTensor, item: Item) -> bool:
    """Whether the item has taken its place in its worker's table, as no piece does."""
    return not entry.slot and kept.place_of(entry) == kept.place_of(item.entries[0])


def _audit(items: Iterable[Item]) -> bool:
    """The next client may not get all pieces of a write, and so could not tell that none has run.

    True if any tensor may have lost a write.
    """
    give_up_at, is_any_due = awake.now() + _AUDITING_S, False
    for memory in {x.tensor._own_memory() for x in items if type(x.tensor) is SpreadTensor}:
        if memory.is_due and memory._epoch != UNAUDITED:
            is_any_due = True
            with contextlib.suppress(TimeoutError, AfieldError):
                memory.audit(max(give_up_at - awake.now(), 0.001))
    return is_any_due
