"""Tells the cluster of the resources in named containers, so that any client can find them."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from afield_core.background import ErrorGuard
from afield_core.op import Op
from afield_core.ops import stateful
from afield_core.spec import Array
from afield_proto.v1.cluster_pb2 import Holding, NameRequest
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.processes.helper import Helper
from afield_service.worker.processes.user_python import Containers
from afield_service.worker.state.held_names import HeldNames

Kernel: TypeAlias = Callable[..., Any]
# A container and a name.
_Key: TypeAlias = tuple[str, str]

_SWEEP_S = 1.0


@dataclass
class _Resource:
    """Where a named resource's object is on this worker."""

    # The process that has the object, and its own number for it.
    process: Helper | None = None
    number: int = 0

    def drop(self) -> None:
        self.process = None


class SharedResources:
    """Claims a resource's name before it is made, and releases that once it is gone.

    afield-kernel threads and afield-sweep share it. `_lock` guards `_creating` and the sweeper's
    start, and `_held` changes by single steps on a dict.
    """

    def __init__(self, containers: Containers, names: HeldNames) -> None:
        self._containers, self._names = containers, names
        # With the instance that the cluster knows it by.
        self._held: dict[_Key, tuple[int, _Resource]] = {}
        # A name is kept while its factory may be running.
        self._creating: Counter[_Key] = Counter()
        self._lock = threading.Lock()
        self._sweeper = threading.Thread(target=self._sweep, name="afield-sweep", daemon=True)

    def wrap_kernels(self, kernels: Mapping[Op, Kernel]) -> dict[Op, Kernel]:
        """The kernels of users' Python, with names claimed and released round them."""
        create, delete = stateful.CREATE_RESOURCE, stateful.DELETE_RESOURCE
        return {
            **kernels,
            create: functools.partial(self._create, kernels[create]),
            delete: functools.partial(self._delete, kernels[delete]),
        }

    def _create(self, create: Kernel, env: KernelEnv, *operands: Array, **options: Any) -> Any:
        """With `anywhere`, one on another worker will do: it then gives that worker, negated."""
        action = NameRequest.CLAIM if options.pop("anywhere", False) else NameRequest.CLAIM_BESIDE
        key = container, name = options["container"], options["name"]
        if not container:
            return create(env, *operands, **options)
        wanted = Holding(container=container, name=name, is_resource=True)
        with self._lock:
            self._creating[key] += 1
            if self._sweeper.ident is None:
                self._sweeper.start()
        try:
            holder, shared = self._names.ask(action, wanted, env.check, _Resource())
            if shared is None:
                return np.asarray(-holder.worker, np.int64)
            self._held[key] = holder.instance, shared
            made = create(env, *operands, **options)
            shared.process, shared.number = self._containers.process_of(container), int(made[0])
            return made
        finally:
            with self._lock:
                self._creating -= Counter([key])
            self._release_if_gone(key)

    def _delete(self, delete: Kernel, env: KernelEnv, **options: Any) -> Any:
        left = delete(env, **options)
        key = options["container"], options["name"]
        if (held := self._held.get(key)) and held[1].number == options["instance"]:
            held[1].drop()
            self._release_if_gone(key)
        return left

    def _sweep(self) -> None:
        """A kill or a crash takes a container's resources, and no op says so."""
        guard = ErrorGuard("give up a lost resource's name")
        while True:
            time.sleep(_SWEEP_S)
            for key in list(self._held):
                with guard:
                    self._release_if_gone(key)

    def _release_if_gone(self, key: _Key) -> None:
        if not (held := self._held.get(key)):
            return
        instance, shared = held

        def is_kept() -> bool:
            if key in self._creating or (
                shared.process and shared.process is self._containers.process_of(key[0])
            ):
                return True
            if self._held.get(key) is held:
                del self._held[key]
            return False

        self._names.release(instance, unless=is_kept)
