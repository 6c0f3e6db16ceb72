"""Takes back the memory of arrays that users have dropped, on the thread afield-freeing.

A finalizer in Python would swallow a Ctrl-C that came while NumPy was working on the array.
"""

import functools
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from afield_core.background import ErrorGuard
from afield_core.spec import Array

_freed: queue.SimpleQueue[weakref.ref[Any]] = queue.SimpleQueue()
# By the id of the weak reference, since an array has no hash.
_actions: dict[int, tuple[weakref.ref[Any], Callable[[], object]]] = {}


def when_freed(storage: Array, action: Callable[[], object]) -> None:
    _start_thread()
    watch = weakref.ref(storage, _freed.put)
    _actions[id(watch)] = watch, action


@functools.cache
def _start_thread() -> None:
    threading.Thread(target=_act, name="afield-freeing", daemon=True).start()


def _act() -> None:
    guard = ErrorGuard("take back an array's memory")
    while True:
        with guard:
            _actions.pop(id(_freed.get()))[1]()
