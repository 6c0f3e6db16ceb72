"""Hooks into the interpreter, to see each instruction that followed code runs in this thread.

From Python 3.12 that is a tool of `sys.monitoring`, beside any other. Python 3.11 has one hook for
each thread, so its events are passed on to the debugger or coverage tool that had it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from afield._tracing.guards import volatile
from afield._tracing.guards.operand_stack import OperandStack, note_call
from afield._tracing.guards.origins import FOLLOWED, Origin, origin_of
from afield._tracing.guards.reads import Reads

# What these are given runs where it cannot be followed.
_SENDERS = ("PyFunction.", "Thread.__init__", "ThreadPoolExecutor.submit")


class _Observer:
    """Takes the interpreter's events during one trace, with an `OperandStack` for each frame."""

    def __init__(self, reads: Reads, outermost: FrameType) -> None:
        # That frame refers to this, and a cycle would keep its callers' tensors alive.
        self.reads, self._outermost_id = reads, id(outermost)
        self._stacks: dict[int, OperandStack] = {}
        self.was_called = False

    def start(self, frame: FrameType) -> bool:
        """A frame starts or resumes. Whether it is followed."""
        self.was_called = True
        self._stacks.pop(id(frame), None)
        try:
            is_followed = self._is_followed(frame)
            if is_followed:
                caller = self._stack_of(frame.f_back)
                self._stacks[id(frame)] = OperandStack(self.reads, frame.f_code, caller)
        except Exception:
            # Such as a RecursionError. It is not the user's, so it must not reach their code.
            self.reads.is_complete = is_followed = False
        return is_followed

    def _is_followed(self, frame: FrameType) -> bool:
        origin = origin_of(frame.f_globals)
        if origin is Origin.LIBRARY and frame.f_code.co_qualname.startswith(_SENDERS):
            for each in list(frame.f_locals.values()):
                self.reads.expose(each, runs_elsewhere=True)
        if origin is Origin.IGNORED and (caller := self._stack_of(frame.f_back)):
            caller.mark_arguments_idle()
        if origin is Origin.TRANSPARENT:
            return self._stack_of(frame.f_back) is not None
        return origin in FOLLOWED and not self._is_ignored(frame.f_back)

    def step(self, frame: FrameType) -> None:
        try:
            if stack := self._stack_of(frame):
                stack.step(frame)
        except Exception:
            self.reads.is_complete = False

    def _stack_of(self, frame: FrameType | None) -> OperandStack | None:
        stack = self._stacks.get(id(frame))
        return stack if stack and frame and stack.code is frame.f_code else None

    def _is_ignored(self, caller: FrameType | None) -> bool:
        while caller and id(caller) != self._outermost_id:
            if stack := self._stack_of(caller):
                return stack.is_printing
            if origin_of(caller.f_globals) is Origin.IGNORED:
                return True
            caller = caller.f_back
        return False


class _Monitor:
    """The `sys.monitoring` tool that hands events to the observers, from Python 3.12 on.

    All tracing threads share it. Under `_lock` they add and remove their observers, the first turns
    the tool on, and the last turns it off. The callbacks take no lock: each looks only at its own
    thread's observers, and the tool stays on while there is one.
    """

    def __init__(self, monitoring: Any) -> None:
        self._monitoring, self._lock = monitoring, threading.RLock()
        self._observers: dict[int, list[_Observer]] = {}
        self._codes: dict[int, CodeType] = {}
        self._tool: int | None = None

    @contextlib.contextmanager
    def hook(self, observer: _Observer) -> Iterator[None]:
        thread = threading.get_ident()
        try:
            with self._lock:
                self._observers.setdefault(thread, []).append(observer)
                if self._tool is None:
                    self._open()
            yield
        finally:
            with self._lock:
                if others := self._observers.pop(thread)[:-1]:
                    self._observers[thread] = others
                if not self._observers and self._tool is not None:
                    self._close()

    def _open(self) -> None:
        monitoring, events = self._monitoring, self._monitoring.events
        # The first two are reserved for no kind of tool.
        self._tool = next((n for n in (4, 3, 5, 2, 1, 0) if not monitoring.get_tool(n)), None)
        if self._tool is not None:
            monitoring.use_tool_id(self._tool, "afield")
            for event in (events.PY_START, events.PY_RESUME, events.PY_THROW):
                monitoring.register_callback(self._tool, event, self._start)
            monitoring.register_callback(self._tool, events.INSTRUCTION, self._step)
            monitoring.set_events(self._tool, events.PY_START | events.PY_RESUME | events.PY_THROW)

    def _close(self) -> None:
        self._monitoring.set_events(self._tool, 0)
        while self._codes:
            self._monitoring.set_local_events(self._tool, self._codes.popitem()[1], 0)
        self._monitoring.free_tool_id(self._tool)
        self._tool = None

    def _start(self, code: CodeType, *_: Any) -> None:
        observers = self._observers.get(threading.get_ident())
        if observers and observers[-1].start(sys._getframe(1)) and id(code) not in self._codes:
            # Where a coverage tool drops a line that no other tool wants, CPython skips the event
            # of that line's first instruction.
            events = self._monitoring.events.INSTRUCTION | self._monitoring.events.LINE
            self._monitoring.set_local_events(self._tool, code, events)
            self._codes[id(code)] = code

    def _step(self, code: CodeType, offset: int) -> None:
        if observers := self._observers.get(threading.get_ident()):
            observers[-1].step(sys._getframe(1))


class _Tracer:
    """The `sys.settrace` function that hands a thread's events to its observer, on Python 3.11."""

    def __init__(self, observer: _Observer) -> None:
        self.observer = observer
        self._other: Any = sys.gettrace()
        self.open_frames = 0

    @contextlib.contextmanager
    def hook(self) -> Iterator[None]:
        if self._other is not None and not callable(self._other):
            # A tool in C, which could be neither called nor put back.
            yield
            return
        try:
            sys.settrace(self)
            yield
        finally:
            is_in_place = sys.gettrace() is self
            if is_in_place:
                sys.settrace(self._other)
            if self.open_frames or not is_in_place:
                self.observer.reads.is_complete = False

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        # A generator that resumes has its function from last time.
        frame.f_trace = None
        other = self.pass_on(self._other, frame, event, argument)
        if not self.observer.start(frame):
            return other
        return _FrameTracer(self, frame, other)

    def pass_on(self, other: Any, frame: FrameType, event: str, argument: Any) -> Any:
        if other is None or self._other is None:
            return None
        result = other(frame, event, argument)
        # coverage.py puts itself back at each call, and a debugger leaves at "continue".
        if sys.gettrace() is not self:
            self._other = sys.gettrace()
            sys.settrace(self)
        return result


class _FrameTracer:
    """The trace function of one followed frame. It also calls `other`, a debugger's or the like."""

    def __init__(self, tracer: _Tracer, frame: FrameType, other: Any) -> None:
        self._tracer, self._other = tracer, other
        self._wants_opcodes, frame.f_trace_opcodes = frame.f_trace_opcodes, True
        tracer.open_frames += 1

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "opcode":
            self._tracer.observer.step(frame)
        elif event == "return":
            self._tracer.open_frames -= 1
            frame.f_trace_opcodes = self._wants_opcodes
        if self._other and (self._wants_opcodes or event != "opcode"):
            self._other = self._tracer.pass_on(self._other, frame, event, argument) or self._other
        else:
            # Python writes this copy of the variables back to the frame. Were it not fresh, that
            # could undo another thread's assignment to a closure's variable.
            frame.f_locals  # noqa: B018
        return self


_monitor = _Monitor(vars(sys)["monitoring"]) if hasattr(sys, "monitoring") else None


def _call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A frame for the hook to hear of, also when `fn` is not written in Python."""
    return fn(*args, **kwargs)


def observed(reads: Reads, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `fn`, and note what it reads."""
    observer = _Observer(reads, sys._getframe())
    note_call(reads, fn, [*args, *kwargs.values()])
    shared_state = volatile.shared_state()
    with _monitor.hook(observer) if _monitor else _Tracer(observer).hook():
        result = _call(fn, args, kwargs)
    if volatile.shared_state() != shared_state:
        reads.ask("numpy.random")
    # Hooks are off at a debugger's prompt.
    reads.is_complete &= observer.was_called
    return result
