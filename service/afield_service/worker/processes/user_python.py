"""Runs users' own Python: in one helper for each context, and one for each named container."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from afield_core import user_code
from afield_core.errors import AuthenticationError, ResourceExhaustedError
from afield_core.failure import random_id
from afield_core.op import Op
from afield_core.ops import stateful
from afield_core.spec import Array
from afield_proto.limits import INLINE_BYTES
from afield_proto.shm.pool import Pool
from afield_proto.shm.segments import Segment
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.processes import user_calls
from afield_service.worker.processes.fork_server import ForkServer
from afield_service.worker.processes.helper import Helper
from afield_service.worker.processes.output_pipes import Printer
from afield_service.worker.state.store import storage_of

_CHECK_INTERVAL_S = 0.004
_MOST_CONTAINERS = 256


class PendingResults(np.ndarray[Any, Any]):
    """Holds a `py_function`'s results until the client has learnt how many there are.

    It is an array because the client holds it as a tensor of that count, and releasing the tensor
    frees the results too.
    """

    results: list[Array]


class _UserProcess:
    """The helper that runs the functions of one context or container, restarted if it has died.

    Any context's afield-kernel may call, one at a time under `_lock`, so each resource is created
    just once. `callers` is under the lock of `Containers`.
    """

    def __init__(self, fork_server: ForkServer) -> None:
        self._fork_server = fork_server
        self._segments = Pool(Segment.create)
        self._helper: Helper | None = None
        self._lock = threading.Lock()
        self.holds_resources = False
        self.callers = 0

    @property
    def is_needed(self) -> bool:
        return bool(
            self.callers or (self.holds_resources and self._helper and self._helper.is_alive)
        )

    def live_helper(self) -> Helper | None:
        if (helper := self._helper) is None or not self._lock.acquire(blocking=False):
            return helper if helper and helper.is_alive else None
        try:
            return None if helper.has_died else helper
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def entered(self, env: KernelEnv) -> Iterator[Helper]:
        while not self._lock.acquire(timeout=_CHECK_INTERVAL_S):
            env.check()
        try:
            env.check()
            if self._helper is None or self._helper.has_died:
                self._kill_helper()
                self._helper = Helper(self._fork_server, self._segments, runs_user_code=True)
            yield self._helper
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._kill_helper()
        self._segments.close()

    def _kill_helper(self) -> None:
        self.holds_resources = False
        if self._helper:
            self._helper.kill()


class Containers:
    """The worker's named containers, each with a helper process that outlives contexts.

    afield-kernel threads add and remove them under `_lock`. `process_of`, which afield-sweep calls
    too, reads without it.
    """

    def __init__(self, fork_server: ForkServer, *, allows_code: bool) -> None:
        self.fork_server, self.allows_code = fork_server, allows_code
        self._processes: dict[str, _UserProcess] = {}
        self._lock = threading.Lock()

    def process_of(self, name: str) -> Helper | None:
        """The live process of a container."""
        return process.live_helper() if (process := self._processes.get(name)) else None

    @contextlib.contextmanager
    def visit(self, name: str) -> Iterator[_UserProcess]:
        with self._lock:
            if name not in self._processes and len(self._processes) >= _MOST_CONTAINERS:
                raise ResourceExhaustedError(
                    f"a worker has at most {_MOST_CONTAINERS} containers. Delete some resources."
                )
            process = self._processes.get(name) or _UserProcess(self.fork_server)
            self._processes[name] = process
            process.callers += 1
        try:
            yield process
        finally:
            with self._lock:
                process.callers -= 1
                is_unused = not process.is_needed and self._processes.pop(name)
            if is_unused:
                process.close()


class UserPython:
    """One context's kernels for `af.py_function` and `af.resource`, which run on afield-kernel.

    afield-executor closes it. Each `_UserProcess` has the lock that orders the two.
    """

    def __init__(self, containers: Containers, printer: Printer) -> None:
        self._containers, self._printer = containers, printer
        self._own = _UserProcess(containers.fork_server)
        # Tells this context's modules from those of others in a shared container.
        self._program = random_id()
        self.kernels: dict[Op, Callable[..., Any]] = {
            stateful.CALL_PYTHON: self._call,
            stateful.UNPACK: _unpack,
            stateful.CREATE_RESOURCE: functools.partial(self._run, user_calls.create_resource),
            stateful.DELETE_RESOURCE: functools.partial(self._run, user_calls.delete_resource),
        }

    def close(self) -> None:
        self._own.close()

    def _run(
        self,
        function: Callable[..., list[Array]],
        env: KernelEnv,
        *operands: Array,
        container: str | None,
        python: str | None = None,
        **options: Any,
    ) -> list[Array]:
        if not self._containers.allows_code:
            raise AuthenticationError(
                "this worker does not run its clients' Python. Start it with --allow-code."
            )
        if python not in (None, here := user_code.python_version()):
            raise RuntimeError(
                f"the client runs {python} and this worker runs {here}, and a function cannot "
                "travel between the two. Use the same minor version of Python on both."
            )
        options["program"], own = self._program, contextlib.nullcontext(self._own)
        visit = self._containers.visit(container) if container else own
        with visit as process, process.entered(env) as helper:
            results = helper.call(function, list(operands), options, env, self._printer)
            if function is not user_calls.call:
                # The id of the resource that it has made, or the number that are left.
                process.holds_resources = bool(results[0])
            return results

    def _call(self, env: KernelEnv, *operands: Array, **options: Any) -> list[Array]:
        results = self._run(user_calls.call, env, *operands, **options)
        # What comes through a pickle may be read-only, or one array for two results.
        results = [x if x.nbytes > INLINE_BYTES else np.array(x) for x in results]
        if options["declared"] is not None:
            return results
        count, *returned = results
        pending = count.view(PendingResults).copy()
        pending.results = returned
        return [np.asarray(pending)]


def _unpack(env: KernelEnv, count: Array, *_: Array, results: int) -> list[Array]:
    pending = storage_of(count)
    if not isinstance(pending, PendingResults):
        raise TypeError("the tensor carries no results")
    returned, pending.results = pending.results, []
    return returned
