"""When the script of a run is over: keeps its top-level arrays, and closes its context."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._connect import connect
from afield._connect.context import Context
from afield._runtime import ambient_state, exiting, open_contexts
from afield._runtime.session import Session
from afield._runtime.waiting import block
from afield_core.errors import AfieldError
from afield_core.failure import Failure
from afield_proto import limits
from afield_proto.v1 import stream_pb2 as pb

# After a cancel, the queued work has so long to finish.
_GRACE_S = 2.0
_TICK_S = 0.1


def finish(
    names: dict[str, Any], error: BaseException | None, was_cancelled: Callable[[], bool]
) -> bool:
    """False if a failure that nobody had seen was printed."""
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
    except (AfieldError, ValueError) as failed:
        _say(f"the script's arrays were not kept: {failed}")
    for each in open_contexts.opened:
        each._stays_open = False
    return exiting.close_all(error)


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
        session.scopes.cancel_all("its run was cancelled")
        session.interrupts.cancel_left_work("its run was cancelled")
    # A cancel that the script has not seen must not stop the uploads.
    if session.scopes.root.reason:
        session.scopes.replace_root(session.scopes.root)


def _keep(context: Context, arrays: dict[str, Any]) -> None:
    kept, session = context.kept, context._session
    # By the identity of the array, so that two names for one stay so.
    tensors: dict[int, Tensor] = {}
    checks = {}
    for name, value in arrays.items():
        try:
            if id(value) not in tensors:
                is_foreign = isinstance(value, Tensor) and value.device._session is not session
                tensors[id(value)] = kept._as_tensor(value.numpy() if is_foreign else value)
            tensor = tensors[id(value)]
            tensor._placed.stream.require_usable()
            checks[name] = tensor._placed.stream.ask(pb.CHECK, tensor._id)
        except Exception as error:
            _say(f"{name} was not kept: {error}")
    block(list(checks.values()), (), None)
    chosen = {name: tensors[id(arrays[name])] for name in checks}
    for name, check in checks.items():
        if not isinstance(failure := check.outcome, Failure):
            continue
        if chosen[name] is not arrays[name] or chosen[name]._placed.stream.failure:
            session.failures.see(failure)
            _say(f"{name} was not kept: {failure.message}")
        elif kept._has_other(name, chosen[name]):
            # The script may have kept an earlier state, which a failure must not cost.
            _say(f"{name} stays as it was last kept: {failure.message}")
        else:
            _say(f"{name} is kept, but reading it raises: {failure.message}")
            continue
        del chosen[name]
    kept.update(chosen)


def _say(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        print("afield:", text.partition("\n")[0], file=sys.stderr, flush=True)
