"""An op with its attributes, as a client has defined it in a slot."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core import ops
from afield_core.errors import CancelledError, ProtocolError
from afield_core.failure import Failure
from afield_core.op import Effect, Family, Op
from afield_core.ops import indexing, stateful
from afield_core.ops.reductions import ALL, ANY, COUNT_NONZERO, MAX, MEAN, MIN, SUM
from afield_proto import limits
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb
from afield_service.backends.device import HOST, Device
from afield_service.config.settings import WorkerSettings
from afield_service.worker.ops.block_kernel import BlockKernel, block_kernel
from afield_service.worker.state.memory import TENSOR_OVERHEAD_BYTES

# Results below this are counted against the memory limit in lots, after they are made.
UNCHECKED_BYTES = 2**20
_LARGE_BYTES = 4 * 2**20
# Setting up a chain takes tens of microseconds. At the least size that is fused, it takes a
# dozen ops or more to win that back.
_WORTHWHILE_NS_PER_BYTE = 3
_CHEAP_CHAINS_TRIED = 2
# Nothing is known of how long a plugin's kernel may block, so it never counts as short.
_PLUGIN_NS = 1e9
_IN_ONE_PASS = (ALL, ANY, COUNT_NONZERO, MAX, MEAN, MIN, SUM)


class OpSummary:
    """As much of a definition as it takes to decode queued instructions and to weigh a cancel."""

    def __init__(self, message: pb.Definition) -> None:
        self.results, self.integers = message.results, message.integers
        self.words = 1 + message.results + message.operands + message.integers
        self.role, self.rebinds = message.role, message.rebinds
        self.shared_assignments = message.shared_assignments
        self.outlives = message.outlives
        self.is_call = message.op == stateful.CALL_FUNCTION.name
        self.result_bytes = message.result_bytes
        self.serves_many_shapes = message.serves_many_shapes


class Definition(OpSummary):
    """An op, its attributes and its issuing line, with its kernel and what it costs to run.

    Any thread may read it. Only `skipped` and `note_chain` change it, on afield-executor.
    """

    def __init__(
        self, message: pb.Definition, settings: WorkerSettings, device: Device = HOST
    ) -> None:
        if max(message.operands + message.integers, message.results) > limits.OPERANDS:
            raise ProtocolError(f"an op has at most {limits.OPERANDS} operands and results")
        if message.ByteSize() > limits.ATTRIBUTE_BYTES:
            raise ProtocolError(f"an op's attributes take at most {limits.ATTRIBUTE_BYTES} bytes")
        if not (message.cost_ns >= 0 and 0 <= message.result_bytes < 2**100):
            raise ProtocolError("an op's estimates must be numbers, and not negative")
        super().__init__(message)
        found = ops.find_by_key(message.op)
        refusal = _edited(message, found)
        found = None if refusal else found
        op = self.op = found or refusal or _missing(message)
        self.key, self.site, self.is_joint = message.op, message.site, message.is_joint
        self.attributes = {key: codec.read_value(item) for key, item in message.attributes.items()}
        # NumPy would take text for a dtype, and make arrays of objects or of raw memory from it.
        if found and not isinstance(self.attributes.get("dtype"), np.dtype | None):
            raise ProtocolError("the attribute dtype must be one of afield's dtypes")
        ufunc = getattr(np, op.ufunc) if op.ufunc and device is HOST else None
        # With one operand too many, a ufunc would write to it.
        is_bare = ufunc and ufunc.nin == message.operands and not (self.attributes or self.integers)
        self.kernel: Callable[..., Any] = (is_bare and ufunc) or device.kernel(op, self.attributes)
        self.device = device
        if device is not HOST:
            # For operands that the device leaves to NumPy.
            self.on_host: Definition = Definition(message, settings)
        self.is_write = op.effect in (Effect.UPDATE, Effect.ASSIGN)
        if self.is_write and (message.results or not message.operands):
            raise ProtocolError(f"{op.name} needs a target, and has no result")

        self.cost_ns = message.cost_ns if found and not op.is_stateful else 0.0
        self.footprint = int(message.result_bytes) + TENSOR_OVERHEAD_BYTES * message.results
        # An op's cost is about a nanosecond for each element.
        self.is_large = max(self.result_bytes, 4 * self.cost_ns) >= large_bytes(settings)
        # Set if it can be a step of a chain.
        self.block_kernel: BlockKernel | None = None
        if (
            op.family is Family.ELEMENTWISE
            and op.effect is not Effect.VIEW
            and device is HOST
            and (self.is_write or self.results == 1)
            # That order depends on the whole operand's flags, which no block has.
            and self.attributes.get("order") != "A"
        ):
            is_binary = message.operands == 2 and not (self.attributes or self.integers)
            self.block_kernel = block_kernel(op, self.kernel, is_binary=is_binary)
        # For a slice or an assignment: whether all that follows its tensors is integers.
        self.has_plain_index = device is HOST and message.operands == 1 + self.is_write
        # For an assignment to a slice: what gives that slice, from the target and the index.
        self.select_target: Callable[..., Any] | None = None
        if op is indexing.SETITEM and device is HOST and _is_basic(self.attributes.get("pattern")):
            self.select_target = device.kernel(indexing.SLICE, self.attributes)
        # Whether it is a reduction in blocks, which a chain can work out as they are needed.
        is_long = device is HOST and self.cost_ns >= settings.step_s * 1e9
        self.ends_a_chain = is_long and op in _IN_ONE_PASS and self.words == 3
        self.element_ns = math.inf if callable(op.cost) else op.cost
        # Skipping it does nothing but fail its one result.
        self.only_computes = self.role == pb.Definition.COMPUTES and self.results == 1
        # The last cancel that skipped it, since a queue may hold it thousands of times.
        self.skipped: tuple[CancelledError, Failure] | None = None

        self._brief_ns, self._cheap_chains = settings.step_s * 1e9 / 5, 0
        self._worthwhile_ns = _WORTHWHILE_NS_PER_BYTE * settings.fuse_above_bytes
        # No op can follow a write in its chain.
        is_worth_a_try = (
            self.cost_ns >= self._worthwhile_ns
            if self.is_write
            else self.result_bytes >= settings.fuse_above_bytes
        )
        self._choose_way(is_fusable=bool(self.block_kernel) and (self.is_large or is_worth_a_try))

    def note_chain(self, cost_ns: float) -> None:
        """After a chain that it has started. The hot loop takes over if they keep being cheap."""
        self._cheap_chains = self._cheap_chains + 1 if cost_ns < self._worthwhile_ns else 0
        can_be_quick = not self.is_large and self.result_bytes < UNCHECKED_BYTES
        if self._cheap_chains == _CHEAP_CHAINS_TRIED and can_be_quick:
            self._choose_way(is_fusable=False)

    def _choose_way(self, *, is_fusable: bool) -> None:
        op = self.op
        # Whether it starts a chain.
        self.is_fusable = is_fusable
        self.is_brief = (
            self.cost_ns < self._brief_ns
            and not (is_fusable or op.is_stateful)
            # The hot loop does not say how far it has got, and these are counted if dropped.
            and not self.shared_assignments
        )
        is_small = self.results == 1 and 0 < self.result_bytes < UNCHECKED_BYTES
        # The rows of a large reduction are shared out among threads.
        is_shared = self.is_large and op.family is Family.REDUCTION
        self.is_quick = self.is_brief and is_small and not is_shared
        is_quick_write = self.is_brief and self.is_write and not (self.is_large or op.on_variables)
        # Its cost if the executor's hot loop may run it, and otherwise infinite.
        self.quick_ns = math.inf
        if self.is_quick or is_quick_write:
            self.quick_ns = self.cost_ns if ops.is_built_in(op) else _PLUGIN_NS


def _is_basic(pattern: Any) -> bool:
    """Whether NumPy gives a view for it."""
    return isinstance(pattern, tuple) and not any(
        entry == indexing.ARRAY or isinstance(entry, bool) for entry in pattern
    )


def large_bytes(settings: WorkerSettings) -> float:
    """From this size an op takes so much of a kernel step that it must look for a cancel."""
    return max(settings.fuse_above_bytes, min(_LARGE_BYTES, settings.step_s * 1e9 / 5))


def _missing(message: pb.Definition) -> Op:
    remedy = "Install the client's release of afield on it."
    if message.package != "afield_core":
        remedy = f"It lacks the plugin {message.package!r:.80}: install that package on it."
    text = f"this worker has no op {message.op!r:.80}. {remedy}"
    return _refusing(message, NotImplementedError, text)


def _edited(message: pb.Definition, found: Op | None) -> Op | None:
    """The client has loaded the plugin's file as it is now, and this worker an earlier version."""
    version = message.plugin_version
    if found and version and version == ops.edited_at(found) != ops.loaded_version(found):
        text = (
            f"the plugin {message.package!r:.80} was changed after this worker loaded it. Restart "
            "the worker. For the warm cluster, run `afield down`."
        )
        return _refusing(message, RuntimeError, text)
    return None


def _refusing(message: pb.Definition, error: type[Exception], text: str) -> Op:
    def refuse(*operands: Any, **attributes: Any) -> Any:
        raise error(text)

    return Op(message.op[:80], refuse, refuse)
