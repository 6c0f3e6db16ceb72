"""What all of a worker's contexts share."""

import os
import socket
import threading

from afield_core.errors import ProtocolError
from afield_proto.v1 import stream_pb2 as pb
from afield_service import backends
from afield_service.backends.device import Device
from afield_service.config.settings import WorkerSettings
from afield_service.worker.execution.counters import WorkerCounters
from afield_service.worker.ops.definition import Definition
from afield_service.worker.processes.fork_server import ForkServer
from afield_service.worker.processes.kernel_helpers import KernelHelpers
from afield_service.worker.processes.user_python import Containers
from afield_service.worker.state.cores import ThreadShare
from afield_service.worker.state.held_names import HeldNames
from afield_service.worker.state.memory import Memory
from afield_service.worker.stateful_ops.data.kernels import DataKernels
from afield_service.worker.stateful_ops.shared_resources import SharedResources
from afield_service.worker.stateful_ops.shared_variables import SharedVariables

# The helpers' imports would otherwise compete with those of a cluster that is starting.
_HELPERS_AFTER_S = 0.5


class WorkerRuntime:
    """The worker's devices, memory, helper processes and shared variables, for all contexts.

    Every context's threads use it, and each part does its own locking. In `running`, each
    afield-executor writes only its own key.
    """

    def __init__(self, settings: WorkerSettings, names: HeldNames) -> None:
        self.settings = settings
        self.name = settings.name or f"{socket.gethostname()}-{os.getpid()}"
        self.devices = backends.devices_of(settings.backend)
        self.thread_share = ThreadShare(settings.threads, self.devices)
        self.memory = Memory(settings.memory_limit_bytes, settings.context_memory_limit_bytes)
        self._fork_server = ForkServer(settings.python_path)
        self.helpers = KernelHelpers(self._fork_server)
        self.containers = Containers(self._fork_server, allows_code=settings.allow_code)
        self.shared_variables = SharedVariables(self.memory, names, self.devices)
        self.shared_resources = SharedResources(self.containers, names)
        self.counters = WorkerCounters()
        data = DataKernels(settings, self._fork_server)
        # Those of the stateful ops that are the same for every context.
        self.kernels = {**data.kernels, **self.shared_variables.kernels}
        # By `OpRunner`: the op whose kernel it is running, and since when.
        self.running: dict[object, tuple[Definition, float]] = {}
        self._is_warming = False

    def device(self, index: int) -> Device:
        if not 0 <= index < len(self.devices):
            raise ProtocolError(f"the worker has no device {index}")
        return self.devices[index]

    def define(self, message: pb.Definition) -> Definition:
        return Definition(message, self.settings, self.device(message.device))

    def warm_up(self) -> None:
        """Have a helper ready before the first large kernel."""
        if not self._is_warming:
            self._is_warming = True
            timer = threading.Timer(_HELPERS_AFTER_S, self.helpers.stand_by)
            timer.daemon = True
            timer.start()

    def close(self) -> None:
        self._fork_server.close()
