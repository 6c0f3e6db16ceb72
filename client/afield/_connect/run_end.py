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
from afield._runtime.context_failures import only_shown
from afield._runtime.waiting import block
from afield_core.errors import AfieldError
from afield_proto import limits
from afield_proto.v1 import stream_pb2 as pb

# After a cancel, the queued work has so long to finish.
_GRACE_S = 2.0
_TICK_S = 0.1


def finish(
    names: dict[str, Any], error: BaseException | None, was_cancelled: Callable[[], bool]
) -> bool:
    """False if a failure that nobody had seen was printed, or an array could not be kept."""
    arrays = {name: value for name, value in names.items() if _is_array(name, value)}
    context = next((each for each in open_contexts.opened if each._session.lease.run), None)
    is_whole = True
    try:
        context = connect.connect() if arrays else context
        if context:
            with ambient_state.changed(scope=None, device=None, tapes=(), trace=None):
                is_whole = _keep(context, arrays, was_cancelled)
    except (AfieldError, ValueError) as failed:
        is_whole = _say(f"the script's arrays were not kept: {failed}")
    for each in open_contexts.opened:
        each._stays_open = False
    return exiting.close_all(error) and is_whole


def _is_array(name: object, value: object) -> bool:
    # By its type, since a proxy may run code to give a class. A memory map has its file.
    kind: Any = type(value)
    if not limits.is_name(name) or issubclass(kind, np.memmap):
        return False
    is_numeric = issubclass(kind, np.ndarray) and getattr(value, "dtype").kind in "biufc"  # noqa: B009
    return is_numeric or issubclass(kind, Tensor)


def _keep(context: Context, arrays: dict[str, Any], was_cancelled: Callable[[], bool]) -> bool:
    kept, session = context.kept, context._session
    # The script may have kept an earlier state under the same name, which a failure must not cost.
    replaced = {name for name in arrays if name in kept}
    if replaced:
        syncs = session.workers.ask_all(pb.SYNC)
        while not (was_cancelled() or block(syncs, (), _TICK_S)):
            pass
    if was_cancelled() and not session.workers.settle(_GRACE_S):
        session.scopes.cancel_all("its run was cancelled")
        session.interrupts.cancel_left_work("its run was cancelled")
    # So that the script's last cancel, which it may not have seen, does not stop the uploads.
    if session.scopes.root.reason:
        session.scopes.replace_root(session.scopes.root)

    tensors: dict[int, Tensor] = {}
    chosen, is_whole = {}, True
    for name, value in arrays.items():
        try:
            if id(value) not in tensors:
                tensors[id(value)] = kept._as_tensor(value)
            tensor = tensors[id(value)]
            tensor._placed.stream.require_usable()
            if name in replaced or tensor is not value:
                with only_shown():
                    tensor.wait()
            chosen[name] = tensor
        except Exception as error:
            if name in replaced and _holds(kept, name, value):
                continue
            cause = str(error).partition("\n")[0]
            outcome = "stays as it was last kept" if name in replaced else "was not kept"
            is_whole = _say(f"{name} {outcome}: {cause}")
    kept.update(chosen)
    return is_whole


def _holds(kept: Any, name: str, value: object) -> bool:
    with contextlib.suppress(AfieldError):
        return kept[name] is value
    return False


def _say(line: str) -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        print(f"afield: {line}", file=sys.stderr, flush=True)
    return False
