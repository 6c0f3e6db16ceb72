"""Array code on other processes and machines.

This is an Array API namespace whose tensors live on workers:

    with afield.connect():
        print((afield.arange(4) ** 2).sum().item())
"""

from afield import (
    _beyond,
    _numpy,
    _standard,
    fft,
    lib,
    linalg,
    nn,
    pickling,
    plugins,
    random,
    special,
    testing,
)
from afield import _spread as _spread
from afield._array.stop_gradient import stop_gradient
from afield._array.tensor import Tensor
from afield._autodiff.custom_gradients import custom_gradient, register_gradient
from afield._autodiff.tape import GradientTape, grad, value_and_grad
from afield._beyond import *  # noqa: F403
from afield._beyond.linalg import matmul, tensordot, vecdot
from afield._connect.connect import connect
from afield._connect.context import Context, Stats
from afield._distributed.collectives import (
    all_gather,
    all_reduce,
    gather,
    reduce_scatter,
    replicate,
    shard,
)
from afield._io.checkpoint import CheckpointReader, load, save
from afield._io.read import describe, read
from afield._io.write import write
from afield._profile import profile
from afield._runtime import ipython as _ipython
from afield._runtime.ambient_state import device, forbid_downloads, forbid_gathers
from afield._runtime.cancellation import CancellationManager
from afield._runtime.device import Device, DeviceGroup, Worker
from afield._spread import from_pieces, spread
from afield._standard import *  # noqa: F403
from afield._standard.inspection import __array_api_version__, __array_namespace_info__
from afield._tracing.function import RetracingWarning, function
from afield._user_code.py_function import is_cancelled, py_function
from afield._user_code.resources import Resource, resource
from afield._variable.variable import Variable
from afield_core.errors import (
    AfieldError,
    AuthenticationError,
    CancelledError,
    ClusterUnreachableError,
    ContextLostError,
    DeadlineExceededError,
    DownloadForbiddenError,
    GatherForbiddenError,
    GradientError,
    NameInUseError,
    NoContextError,
    PerformanceWarning,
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
    "DeviceGroup",
    "DownloadForbiddenError",
    "GatherForbiddenError",
    "GradientError",
    "GradientTape",
    "NameInUseError",
    "NoContextError",
    "PerformanceWarning",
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
    "__array_api_version__",
    "__array_namespace_info__",
    "all_gather",
    "all_reduce",
    "connect",
    "custom_gradient",
    "describe",
    "device",
    "fft",
    "forbid_downloads",
    "forbid_gathers",
    "from_pieces",
    "function",
    "gather",
    "grad",
    "is_cancelled",
    "lib",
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
    "spread",
    "stop_gradient",
    "tensordot",
    "testing",
    "value_and_grad",
    "vecdot",
    "write",
]
__all__ += _standard.__all__  # type: ignore[attr-defined]
__all__ += _beyond.__all__  # type: ignore[attr-defined]
_numpy.publish(globals())

# So that pickles name public paths, and go on loading when a module moves. The other classes keep
# their modules, since `inspect` finds a class's source by that.
for _value in map(globals().get, __all__):
    _is_error = isinstance(_value, type) and issubclass(_value, Exception)
    if _is_error or _value is Stats or type(_value) is type(connect):
        _value.__module__ = __name__

_ipython.hide_own_frames()
