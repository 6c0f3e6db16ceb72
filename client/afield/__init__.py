"""Array code on other processes and machines.

This is an Array API namespace whose tensors live on workers:

    with afield.connect():
        print((afield.arange(4) ** 2).sum().item())
"""

from afield import _beyond, _standard, fft, linalg, plugins, random, special
from afield._ambient import device, forbid_downloads
from afield._beyond import *  # noqa: F403
from afield._checkpoint import CheckpointReader, load, save
from afield._connect import connect
from afield._context import Context, Stats
from afield._device import Device, Worker
from afield._manager import CancellationManager
from afield._py_function import Resource, is_cancelled, py_function, resource
from afield._standard import *  # noqa: F403
from afield._tensor import Tensor
from afield.linalg import matmul, tensordot, vecdot
from afield_core.errors import (
    AfieldError,
    AuthenticationError,
    CancelledError,
    ClusterUnreachableError,
    ContextLostError,
    DeadlineExceededError,
    DownloadForbiddenError,
    NoContextError,
    ProtocolError,
    RemoteError,
    ResourceExhaustedError,
    ResourceLostError,
    WorkerLostError,
    WrongContextError,
)

__version__ = "0.1.0"
__all__ = [
    "AfieldError",
    "AuthenticationError",
    "CancellationManager",
    "CancelledError",
    "CheckpointReader",
    "ClusterUnreachableError",
    "Context",
    "ContextLostError",
    "DeadlineExceededError",
    "Device",
    "DownloadForbiddenError",
    "NoContextError",
    "ProtocolError",
    "RemoteError",
    "Resource",
    "ResourceExhaustedError",
    "ResourceLostError",
    "Stats",
    "Tensor",
    "Worker",
    "WorkerLostError",
    "WrongContextError",
    "connect",
    "device",
    "fft",
    "forbid_downloads",
    "is_cancelled",
    "linalg",
    "load",
    "matmul",
    "plugins",
    "py_function",
    "random",
    "resource",
    "save",
    "special",
    "tensordot",
    "vecdot",
]
__all__ += _standard.__all__
__all__ += _beyond.__all__
