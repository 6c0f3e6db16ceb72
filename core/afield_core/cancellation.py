"""The tree of cancellable nodes that the client's and the worker's cancel scopes build on."""

import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeAlias

from afield_core import alarms
from afield_core.errors import CancelledError, DeadlineExceededError

Callback: TypeAlias = Callable[[CancelledError], object]

_log = logging.getLogger("afield")
# Re-entrant, because a signal handler may cancel while its thread is in here.
_tree_lock = threading.RLock()
_tokens = itertools.count(1)


class _CallbackDepth(threading.local):
    """How many runs of cancellation callbacks this thread is inside. Each thread has its own."""

    value = 0


_callback_depth = _CallbackDepth()


class Cancellable:
    """A node of a tree, in which cancelling one node cancels all those below it.

    It is live, then cancelling while its callbacks run, then cancelled. The first reason wins.

    Any thread may cancel it, and a deadline does so on the `afield-alarms` thread. `_tree_lock`,
    one for all trees, guards the links, the setting of `reason`, and the callbacks until then.
    `reason` is set only once, so it is read without the lock. Callbacks run after the lock is
    released.
    """

    def __init__(self) -> None:
        self.reason: CancelledError | None = None
        self._parent: Self | None = None
        self._children: weakref.WeakSet[Self] | None = None
        self._deadline: float | None = None
        self._callbacks: dict[int, Callback] = {}
        self._callbacks_done: threading.Event | None = None
        # Woken before any callback runs, so that a slow callback holds up no waiting thread.
        self.waiters: set[Callable[[], object]] = set()

    @property
    def is_cancelling(self) -> bool:
        return self._callbacks_done is not None and not self._callbacks_done.is_set()

    @property
    def is_cancelled(self) -> bool:
        return self.reason is not None and not self.is_cancelling

    def register_callback(self, fn: Callback) -> int | None:
        if not callable(fn):
            raise TypeError(f"a callback must be callable, not {type(fn).__name__}")
        with _tree_lock:
            if self.reason is not None:
                return None
            token = next(_tokens)
            self._callbacks[token] = fn
            return token

    def try_deregister_callback(self, token: int | None) -> bool:
        with _tree_lock:
            if self.reason is not None or token is None:
                return False
            return self._callbacks.pop(token, None) is not None

    def deregister_callback(self, token: int | None) -> bool:
        removed = self.try_deregister_callback(token)
        if not removed and self._callbacks_done and not _callback_depth.value:
            self._callbacks_done.wait()
        return removed

    def _link(self, parent: Self | None, timeout_s: float | None) -> None:
        if parent is not None:
            with _tree_lock:
                self._parent = parent
                if parent._children is None:
                    parent._children = weakref.WeakSet()
                parent._children.add(self)
            if parent.reason is not None:
                self.cancel(parent.reason)
        if timeout_s is not None:
            self._deadline = time.monotonic() + timeout_s
            if timeout_s <= 0:
                self._expire()
            else:
                alarms.call_at(self._deadline, self._expire)

    def lineage(self) -> Iterator[Self]:
        """Itself, and then each of its ancestors."""
        node: Self | None = self
        while node is not None:
            yield node
            node = node._parent

    def _expire(self) -> None:
        reason = DeadlineExceededError("the manager's timeout has passed")
        self.cancel(reason, borrow_thread=False)

    def cancel(self, reason: CancelledError, *, borrow_thread: bool = True) -> None:
        """Cancel the subtree. Callbacks get a thread of their own unless they may have this one."""
        with _tree_lock:
            reached, frontier = [], [self]
            while frontier:
                node = frontier.pop()
                if node.reason is None:
                    if node._callbacks:
                        node._callbacks_done = threading.Event()
                    node.reason = reason
                    reached.append(node)
                    frontier.extend(node._children or ())
        try:
            _announce(reached)
        except KeyboardInterrupt:
            _announce(reached)
            raise
        if calling := [node for node in reached if node._callbacks]:
            if borrow_thread:
                _run_callbacks(calling, reason)
            else:
                threading.Thread(target=_run_callbacks, args=(calling, reason), daemon=True).start()

    def _on_cancel(self) -> None:
        """Runs as soon as `reason` is set, and again if Ctrl-C cuts it short. It must not block."""


def _announce(nodes: Sequence[Cancellable]) -> None:
    for node in nodes:
        node._on_cancel()
        for wake in list(node.waiters):
            wake()


def _run_callbacks(nodes: Sequence[Cancellable], reason: CancelledError) -> None:
    _callback_depth.value += 1
    try:
        for node in nodes:
            for callback in node._callbacks.values():
                try:
                    callback(reason)
                except Exception:
                    _log.exception("a cancellation callback raised")
    finally:
        _callback_depth.value -= 1
        for node in nodes:
            node._callbacks = {}
            if node._callbacks_done:
                node._callbacks_done.set()
