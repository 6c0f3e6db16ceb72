"""A helper process's main loop: it takes calls from its worker, one at a time."""

import contextlib
import ctypes
import gc
import mmap
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from afield_core import ops, user_code
from afield_core.failure import Failure
from afield_proto.shm import heap
from afield_service.worker.processes import channel
from afield_service.worker.processes.channel import Channel, InSegment
from afield_service.worker.processes.conveyor import Conveyor
from afield_service.worker.state.thread_pools import ThreadPools

INTERRUPT = signal.SIGUSR1
_MAPPINGS_KEPT = 4
# malloc takes no larger block as a reason to keep freed ones.
_CHUNK_BYTES = 31 * 2**20
_LIBC = ctypes.CDLL(None)
# Room for a siginfo_t on any system.
_SignalInfo = ctypes.c_int64 * 32


class Call(NamedTuple):
    """A request to a helper to run `function(*operands, **options)`, which gives arrays."""

    function: Callable[..., list[Any]]
    operands: list[Any]
    options: dict[str, Any]
    segment: str
    threads: int


class Conversation(NamedTuple):
    """A request to a helper to run `function(conveyor, **options)`, with slots in that segment."""

    function: Callable[..., Any]
    options: dict[str, Any]
    segment: str


class Results(NamedTuple):
    """A helper's answer to a call that has succeeded.

    If some results need room, the worker answers with a segment, and is told when that is full.
    """

    placed: list[Any]
    nbytes: int


class Interrupted(BaseException):
    """Raised in a user's function that goes on after a cancel. `except Exception` lets it pass."""


def run_kernel(*operands: Any, op: str, attributes: dict[str, Any]) -> list[Any]:
    found = ops.find_by_key(op)
    assert found
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        returned = found.kernel(np, *operands, **attributes)
    return list(map(np.asarray, returned if isinstance(returned, list | tuple) else [returned]))


class _CallServer:
    """Runs the worker's calls on the helper's main thread, and sends back what they give."""

    def __init__(self, worker: Channel, flag: mmap.mmap) -> None:
        self._worker, self._flag = worker, flag
        self._mappings: dict[str, mmap.mmap] = {}
        self._is_interruptible = self._was_interrupted = False
        self._pools = ThreadPools()
        self._threads = 0
        user_code.is_cancelled = lambda: bool(flag[0])
        signal.signal(INTERRUPT, self._interrupt)
        self._pid = os.getpid()
        # A child that held the channel open would hide this process's death from the worker.
        os.register_at_fork(after_in_child=worker.close)

    def serve_one(self) -> None:
        call, descriptors = self._worker.receive()
        if isinstance(call, Conversation):
            self._converse(call, self._map(call.segment, descriptors))
            return
        if call.threads != self._threads:
            self._pools.resize(call.threads)
            self._pools.size_later_pools(call.threads)
            self._threads = call.threads
        memory = self._map(call.segment, descriptors)
        operands = [x.found_in(memory) if isinstance(x, InSegment) else x for x in call.operands]
        before, status, self._was_interrupted = _threads_and_children(), 0, False
        try:
            try:
                self._is_interruptible = True
                results = call.function(*operands, **call.options)
            finally:
                self._is_interruptible = False
        except BaseException as error:
            outcome: Failure | None = Failure.of(error)
            code = error.code or 0 if isinstance(error, SystemExit) else 1
            status = code if isinstance(code, int) else 1
        else:
            outcome = None
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        _LIBC.fflush(None)
        if os.getpid() != self._pid:
            # The function forked, and this is its child.
            os._exit(status)
        if self._was_interrupted and not _threads_and_children() <= before:
            # What it started would go on. The worker kills the whole process group.
            os._exit(1)
        if outcome or self._flag[0]:
            self._worker.send(outcome or Results([], 0))
        else:
            self._hand_over(results, operands)

    def _converse(self, opening: Conversation, slots: mmap.mmap | None) -> None:
        heap.keep_freed_chunks(_CHUNK_BYTES)
        modules = len(sys.modules)
        Conveyor(self._worker, slots).converse(opening.function, opening.options)
        # Collected later, an object of h5py's could stall the very thread that h5py waits for.
        gc.collect()
        if len(sys.modules) > modules:
            # So that the next collections need not go through the libraries.
            gc.freeze()
        heap.trim()

    def _hand_over(self, results: list[Any], operands: list[Any]) -> None:
        # The results may be written over the operands.
        results[:] = [x.copy("K") if _aliases(x, operands) else x for x in results]
        placed, nbytes = channel.place(results)
        self._worker.send(Results(placed, nbytes))
        if nbytes:
            name, descriptors = self._worker.receive()
            if descriptors:
                channel.write(results, placed, self._map(name, descriptors), lambda: None)
            results.clear()
            self._worker.send(None)

    def _map(self, name: str, descriptors: list[int]) -> mmap.mmap | None:
        if not descriptors:
            return None
        known = self._mappings.pop(name, None)
        self._mappings[name] = known or mmap.mmap(descriptors[0], 0)
        os.close(descriptors[0])
        if len(self._mappings) > _MAPPINGS_KEPT:
            del self._mappings[next(iter(self._mappings))]
        return self._mappings[name]

    def _interrupt(self, *_: object) -> None:
        if self._is_interruptible and self._flag[0]:
            self._is_interruptible, self._was_interrupted = False, True
            raise Interrupted("the call was cancelled")


def _threads_and_children() -> set[object]:
    """This process's threads, and a mark if it has any child process."""
    found: set[object] = set(threading.enumerate())
    # macOS has the call, but Python offers it there only from 3.13. It fails if there is no child.
    if _LIBC.waitid(os.P_ALL, 0, _SignalInfo(), os.WEXITED | os.WNOHANG | os.WNOWAIT) == 0:
        found.add("children")
    return found


def _aliases(result: Any, operands: list[Any]) -> bool:
    return any(isinstance(x, np.ndarray) and np.may_share_memory(result, x) for x in operands)


def serve(channel_descriptor: int, flag_descriptor: int, *outputs: int) -> None:
    for standard, descriptor in enumerate(outputs, start=1):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    if outputs:
        sys.stdout, sys.stderr = (
            open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            for number in (1, 2)
        )
    # Or every helper would draw the numbers of the process that it was forked from.
    np.random.seed()
    os.set_inheritable(channel_descriptor, False)
    helper = _CallServer(Channel(channel_descriptor), mmap.mmap(flag_descriptor, 0))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            helper.serve_one()
