"""Array code on other processes and machines.

This is an Array API namespace whose tensors live on workers:

    with afield.connect():
        print((afield.arange(4) ** 2).sum().item())
"""

from afield import _beyond, _standard, fft, linalg, nn, pickling, plugins, random, special, testing
from afield._ambient import device, forbid_downloads
from afield._beyond import *  # noqa: F403
from afield._checkpoint import CheckpointReader, load, save
from afield._collectives import all_gather, all_reduce, gather, reduce_scatter, replicate, shard
from afield._connect import connect
from afield._context import Context, Stats
from afield._custom_gradients import custom_gradient, register_gradient, stop_gradient
from afield._device import Device, Worker
from afield._function import RetracingWarning, function
from afield._manager import CancellationManager
from afield._profile import profile
from afield._py_function import is_cancelled, py_function
from afield._read import read
from afield._resources import Resource, resource
from afield._standard import *  # noqa: F403
from afield._tape import GradientTape, grad, value_and_grad
from afield._tensor import Tensor
from afield._variable import Variable
from afield.linalg import matmul, tensordot, vecdot
from afield_core.errors import (
    AfieldError,
    AuthenticationError,
    CancelledError,
    ClusterUnreachableError,
    ContextLostError,
    DeadlineExceededError,
    DownloadForbiddenError,
    GradientError,
    NoContextError,
    ProtocolError,
    RemoteError,
    ResourceExhaustedError,
    ResourceLostError,
    TracingError,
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
    "GradientError",
    "GradientTape",
    "NoContextError",
    "ProtocolError",
    "RemoteError",
    "Resource",
    "ResourceExhaustedError",
    "ResourceLostError",
    "RetracingWarning",
    "Stats",
    "Tensor",
    "TracingError",
    "Variable",
    "Worker",
    "WorkerLostError",
    "WrongContextError",
    "all_gather",
    "all_reduce",
    "connect",
    "custom_gradient",
    "device",
    "fft",
    "forbid_downloads",
    "function",
    "gather",
    "grad",
    "is_cancelled",
    "linalg",
    "load",
    "matmul",
    "nn",
    "pickling",
    "plugins",
    "profile",
    "py_function",
    "random",
    "read",
    "reduce_scatter",
    "register_gradient",
    "replicate",
    "resource",
    "save",
    "shard",
    "special",
    "stop_gradient",
    "tensordot",
    "testing",
    "value_and_grad",
    "vecdot",
]
__all__ += _standard.__all__
__all__ += _beyond.__all__
