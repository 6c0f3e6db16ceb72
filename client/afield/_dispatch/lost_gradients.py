"""Refuses what would silently lose a gradient: an implicit read, or an op on another thread.

A tape hears only of the ops in its block. "Elsewhere" is any thread or asyncio task that has not
inherited the block's context.
"""

from __future__ import annotations

import contextlib
import dis
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from afield._dispatch.late_bound import namespace
from afield._runtime import ambient_state
from afield_core.errors import GradientError
from afield_core.op import Op

if TYPE_CHECKING:
    from afield._autodiff.tape import GradientTape
    from afield._dispatch.handle import Handle

# The tapes of all threads, once for each block that is open.
open_tapes: list[weakref.ref[GradientTape]] = []
# When a tensor's shape was last set in place.
reshaped_at = [0]
# Those whose block this thread or task is in. None until it has been in one.
_entered: ContextVar[tuple[GradientTape, ...] | None] = ContextVar("afield tapes", default=None)
# Inside a custom gradient's function: the tape that it answers to, and who is told of a read.
_allowed_reads: ContextVar[tuple[GradientTape, Callable[[Sequence[Any]], None]] | None] = (
    ContextVar("afield reads", default=None)
)


def enter(tape: GradientTape) -> None:
    _entered.set((*(_entered.get() or ()), tape))
    open_tapes.append(weakref.ref(tape, open_tapes.remove))


def leave(tape: GradientTape) -> None:
    with contextlib.suppress(ValueError):
        open_tapes.remove(weakref.ref(tape))
    _entered.set(tuple(each for each in _entered.get() or () if each is not tape))


@contextlib.contextmanager
def allowing_reads(note: Callable[[Sequence[Any]], None]) -> Iterator[None]:
    """A custom gradient makes up for the block's reads, unless it may be differentiated again."""
    tapes = _entered.get() or ()
    is_allowed = len(tapes) == 1 and not tapes[0]._persistent
    token = _allowed_reads.set((tapes[0], note) if is_allowed else None)
    try:
        yield
    finally:
        _allowed_reads.reset(token)


def check_op(op: Op, operands: Sequence[Any], results: Sequence[Handle], site: str) -> None:
    """Shows an op to the tapes that are open elsewhere, before it is queued."""
    entered = _entered.get()
    for reference in open_tapes.copy():
        tape = reference()
        if tape and tape not in (entered or ()) and (graph := tape._graph):
            graph.other_threads.record(op, operands, results, site, has_tapes=entered is not None)


def check_read(tensor: Handle, what: str) -> None:
    """`what` is about to read the tensor, without having asked for its values by name."""
    # A traced function refuses every read in its own words.
    if not open_tapes or tensor.dtype.kind not in "fc" or ambient_state.current.get().trace:
        return
    entered, allowed = _entered.get(), _allowed_reads.get()
    for reference in open_tapes.copy():
        tape = reference()
        if not tape or not (graph := tape._graph):
            continue
        if tape not in (entered or ()):
            if graph.other_threads.is_barred(tensor, has_tapes=entered is not None):
                _refuse_read(tape, what)
        elif allowed and allowed[0] is tape:
            allowed[1]([tensor])
        elif (
            isinstance(tensor, namespace.Variable)
            or graph.follows(tensor)
            or graph.other_threads.origins(tensor)
        ):
            _refuse_read(tape, what)


def _refuse_read(tape: GradientTape, what: str) -> None:
    # Unlike `calling_frame`, this stops at NumPy's frames, where `restore_refusal` may look.
    caller: FrameType = sys._getframe()
    while f"{caller.f_globals.get('__package__')}.".startswith("afield.") and caller.f_back:
        caller = caller.f_back
    # `"%.2f" % loss` calls `__float__`, and only the caller's instruction tells that it prints.
    instructions = dis.get_instructions(caller.f_code)
    if what == "float()" and any(
        each.offset == caller.f_lasti and each.argrepr in ("%", "%=") for each in instructions
    ):
        return
    message = (
        f"{what} reads a tensor that a tape follows, and no gradient would pass through what is "
        "computed from it. Use afield's own functions. If the value is meant as a constant, read "
        "it with .item() or .numpy(), or pass it through af.stop_gradient."
    )
    tape._refused = caller.f_code, caller.f_lasti, message
    raise GradientError(message)


def restore_refusal(tape: GradientTape, error: BaseException, trace: TracebackType) -> None:
    """Compiled code may put its own error in a refusal's place, as NumPy does in `a[0] = x`."""
    while trace.tb_next:
        trace = trace.tb_next
    if tape._refused and tape._refused[:2] == (trace.tb_frame.f_code, trace.tb_lasti):
        raise GradientError(tape._refused[2]).with_traceback(error.__traceback__) from None
