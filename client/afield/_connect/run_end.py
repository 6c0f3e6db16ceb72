"""When the script of a run is over: keeps its top-level arrays, and lets its context close."""

import contextlib
import heapq
from collections.abc import Callable
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._connect import connect
from afield._connect.context import Context
from afield._connect.kept_entries import is_lost, pieces_of
from afield._runtime import ambient_state, exiting, open_contexts
from afield._runtime.session import Session
from afield._runtime.waiting import block
from afield._spread.tensor import SpreadTensor
from afield_core.errors import WorkerLostError
from afield_core.failure import Failure
from afield_proto import limits, notices
from afield_proto.v1 import stream_pb2 as pb

# After a cancel, the queued work has so long to finish.
_GRACE_S = 2.0
_TICK_S = 0.1
_EARLIER = ".earlier"


def finish(names: dict[str, Any], was_cancelled: Callable[[], bool]) -> None:
    arrays = {name: value for name, value in names.items() if _is_array(name, value)}
    context = next((each for each in open_contexts.opened if each._session.lease.run), None)
    try:
        with ambient_state.changed(scope=None, device=None, tapes=(), trace=None):
            if arrays:
                context = connect.connect()
                _finish_work(context._session, was_cancelled, _GRACE_S)
                _keep(context, arrays)
            elif context and was_cancelled():
                _finish_work(context._session, was_cancelled, _GRACE_S if context.kept else 0)
    except Exception as failed:
        _say(f"the script's arrays were not kept: {failed}")
    for each in open_contexts.opened:
        each._stays_open = False


def close_now() -> None:
    """For a process that will not run its exit handlers."""
    exiting.close_all(KeyboardInterrupt())


def _is_array(name: object, value: Any) -> bool:
    # By its type, since a proxy may run code to give a class. A memory map has its file.
    kind = type(value)
    if not limits.is_name(name) or issubclass(kind, np.memmap):
        return False
    return issubclass(kind, Tensor) or (
        issubclass(kind, np.ndarray) and value.dtype.kind in "biufc"
    )


def _finish_work(session: Session, was_cancelled: Callable[[], bool], grace_s: float) -> None:
    syncs = session.workers.ask_all(pb.SYNC)
    while not (was_cancelled() or block(syncs, (), _TICK_S)):
        pass
    if not block(syncs, (), grace_s):
        scopes = [session.scopes.root, *session.scopes.known()]
        session.scopes.cancel_all("its run was cancelled")
        session.interrupts.cancel_left_work("its run was cancelled")
        # A write that has not begun is then as if the script had stopped before it.
        for scope in scopes:
            session.failures.tell_raised(scope.id)
    # A cancel that the script has not seen must not stop the uploads.
    if session.scopes.root.reason:
        session.scopes.replace_root(session.scopes.root)


def _keep(context: Context, arrays: dict[str, Any]) -> None:
    kept, session = context.kept, context._session
    # By the identity of the array, so that two names for one stay so.
    tensors: dict[int, Tensor] = {}
    checks = {}
    staying = (x for x in kept if x not in arrays or kept._has_other(x, arrays[x], only_own=True))
    room = limits.KEPT_TENSORS - len(list(staying))
    if len(arrays) > room:
        _say(f"only the largest {room} of {len(arrays)} arrays are kept, which is the limit")
        arrays = dict(heapq.nlargest(room, arrays.items(), key=lambda item: item[1].nbytes))
    for name, value in arrays.items():
        try:
            if id(value) not in tensors:
                is_foreign = isinstance(value, Tensor) and value.device._session is not session
                tensors[id(value)] = kept._as_tensor(value.numpy() if is_foreign else value)
            tensor = tensors[id(value)]
            if type(tensor) is SpreadTensor:
                tensor._audit()
            for piece in (pieces := pieces_of(tensor)):
                piece._placed.stream.require_usable()
            checks[name] = [piece._placed.stream.ask(pb.CHECK, piece._id) for piece in pieces]
        except Exception as error:
            _say(f"{name} was not kept: {error}")
    block([check for each in checks.values() for check in each], (), None)
    chosen = {name: tensors[id(arrays[name])] for name in checks}
    for name, each in checks.items():
        if not (failures := [x.outcome for x in each if isinstance(x.outcome, Failure)]):
            continue
        failure = failures[0]
        if chosen[name] is not arrays[name] or is_lost(chosen[name]):
            for seen in failures:
                session.failures.see(seen)
            _say(f"{name} was not kept: {failure.message}")
        elif kept._has_other(name, chosen[name]):
            # The script may have kept an earlier state, which a failure must not cost.
            _say(f"{name} stays as it was last kept: {failure.message}")
        else:
            _say(f"{name} is kept, but reading it raises: {failure.message}")
            continue
        del chosen[name]
    for name in [x for x in chosen if kept._has_other(x, chosen[x], only_own=True)]:
        with contextlib.suppress(WorkerLostError):
            key = name[: limits.NAME_LENGTH - len(_EARLIER)] + _EARLIER
            kept[key] = kept[name]
            _say(f"the variable {name} is kept, and what the script had kept so is now {key!r}")
    kept.update(chosen)


def _say(text: str) -> None:
    notices.say(text.partition("\n")[0])
