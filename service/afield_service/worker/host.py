"""What all of a worker's contexts share."""

import os
import socket
import threading

from afield_core.errors import ProtocolError
from afield_service import backends
from afield_service.backends.device import Device
from afield_service.settings import WorkerSettings
from afield_service.worker.cores import ThreadShare
from afield_service.worker.definition import Definition
from afield_service.worker.memory import Memory
from afield_service.worker.names import HeldNames
from afield_service.worker.processes.kernel_helpers import KernelHelpers
from afield_service.worker.processes.nursery import Nursery
from afield_service.worker.processes.user_python import Containers
from afield_service.worker.reading.reader import Reader
from afield_service.worker.shared_resources import SharedResources
from afield_service.worker.shared_variables import SharedVariables
from afield_service.worker.tally import Ledger

# The helpers' imports would otherwise compete with those of a cluster that is starting.
_HELPERS_AFTER_S = 0.5


class Host:
    def __init__(self, settings: WorkerSettings, names: HeldNames) -> None:
        self.settings = settings
        self.name = settings.name or f"{socket.gethostname()}-{os.getpid()}"
        self.devices = backends.devices_of(settings.backend)
        self.thread_share = ThreadShare(settings.threads, self.devices)
        self.memory = Memory(settings.memory_limit_bytes, settings.context_memory_limit_bytes)
        self._nursery = Nursery(settings.python_path)
        self.helpers = KernelHelpers(self._nursery)
        self.containers = Containers(self._nursery, allows_code=settings.allow_code)
        self.shared_variables = SharedVariables(self.memory, names)
        self.shared_resources = SharedResources(self.containers, names)
        self.ledger = Ledger()
        self.reader = Reader(settings, self.memory.limit)
        # By runner: the op that it is running with care, and since when.
        self.running: dict[object, tuple[Definition, float]] = {}
        self._is_warming = False

    def device(self, index: int) -> Device:
        if not 0 <= index < len(self.devices):
            raise ProtocolError(f"the worker has no device {index}")
        return self.devices[index]

    def warm_up(self) -> None:
        """Have a helper ready before the first large kernel."""
        if not self._is_warming:
            self._is_warming = True
            timer = threading.Timer(_HELPERS_AFTER_S, self.helpers.stand_by)
            timer.daemon = True
            timer.start()

    def close(self) -> None:
        self._nursery.close()
