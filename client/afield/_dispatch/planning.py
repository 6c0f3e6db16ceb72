"""Works out an op's result shapes and its definition once, and caches them as a `Plan`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from afield._dispatch import bytecode, scalars, small_arrays
from afield._dispatch.call_site import site_of
from afield._dispatch.handle import Handle, PlacedSpec, forget_specs, placed_spec
from afield._dispatch.recording import WRITES
from afield._runtime.cancel_scope import CancelScope
from afield._runtime.device import Device
from afield._runtime.stream import pacer
from afield_core import ops
from afield_core.dtypes import BY_NAME, canonical
from afield_core.errors import ResourceExhaustedError
from afield_core.op import DataDependent, Effect, Family, Op
from afield_core.spec import Array, Scalar, Spec
from afield_proto import limits
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Limits

_REMEMBERED = 8192
# Work that takes longer than this leaves at once, since the worker would idle while it lingered.
_URGENT_NS = 200_000
# From this size, a worker does better to measure a result than to set its bound aside.
_BOUNDED_BYTES = limits.MiB
_SHARED_MESSAGE_BYTES = 7 * limits.MiB // 2
_OPERAND_BYTES = 24
_PLACEHOLDER = Spec((), BY_NAME["bool"])
_OWN_KEYS = frozenset({int, str, type(None)})
_id_of = operator.attrgetter("_id")
_ROLES = {
    Effect.FRESH: pb.Definition.COMPUTES,
    Effect.VIEW: pb.Definition.VIEWS,
    Effect.UPDATE: pb.Definition.WRITES,
    Effect.ASSIGN: pb.Definition.WRITES,
}

# A signature is an op, the id of the calling code and its instruction, the named device, a key for
# the attributes, and from here on a key for each operand.
FIRST_OPERAND = 5
Signature: TypeAlias = tuple[Any, ...]
# A plan, and the spec of its first result, if it has one.
Planned: TypeAlias = "tuple[Plan, PlacedSpec | None]"

plans: dict[Signature, Planned] = {}
# For `any_length.py`: the plans that serve many shapes, and the signatures that it has given one.
shared_plans: dict[Hashable, Any] = {}
adapted: list[Signature] = []
# What `_spread/` works out once, for a line or for a layout.
spread_plans: dict[Hashable, Any] = {}
_inferences: dict[Hashable, Inference] = {}


class Inference(NamedTuple):
    """What follows from an op and its operands' shapes and dtypes, on any line and device."""

    # None where the values decide the shapes.
    specs: list[Spec] | None
    is_several: bool
    definition: pb.Definition


class Plan:
    """All that stays the same each time one line issues one op on operands of the same specs.

    The user's threads share plans and only read them, and afield-sender alone uses `slot`. So there
    is no lock: two threads that miss the cache at once each make a plan.
    """

    __slots__ = (
        "after",
        "array_bytes",
        "code",
        "constants",
        "definition",
        "inference",
        "is_plain",
        "is_view",
        "op",
        "result_specs",
        "site",
        "slot",
        "stream",
    )

    def __init__(
        self,
        op: Op,
        inference: Inference,
        operands: Sequence[Any],
        device: Device,
        caller: FrameType,
    ) -> None:
        self.op, self.stream, self.inference = op, device._stream, inference
        arrays = [operand for operand in operands if type(operand) is np.ndarray]
        _require_within(self.stream.limits, inference, arrays)
        # Where the values decide the shapes, the results start with a placeholder.
        specs = inference.specs or [_PLACEHOLDER] * inference.definition.results
        self.result_specs = [placed_spec(spec, device) for spec in specs]
        self.site = site_of(caller)
        self.definition = pb.Definition(
            site=self.site, device=device._index, rebinds=bytecode.rebinds(caller)
        )
        self.definition.MergeFrom(inference.definition)
        # The cache knows the caller by the id of its code, which this keeps from being reused.
        self.code = caller.f_code
        first_operand = 1 + self.definition.results
        # The places in a queued op of the operands that are no tensors.
        self.constants = [
            place
            for place, operand in enumerate(operands, first_operand)
            if not isinstance(operand, Handle | Spec)
        ]
        # The most that the NumPy arrays among them take, also if the plan serves many lengths.
        self.array_bytes = sum(min(x.nbytes, small_arrays.MOST_BYTES) for x in arrays)
        self.is_view = op.effect is Effect.VIEW
        # What to call once the op is queued, if anything.
        cost_ns = self.definition.cost_ns
        self.after = self.stream.flush if cost_ns > _URGENT_NS else None
        if self.stream.pacer and cost_ns > pacer.LEAST_NS:
            is_fusable = op.family is Family.ELEMENTWISE or op.effect in WRITES
            is_last = op.effect is not Effect.FRESH or bytecode.ends_an_expression(caller)
            told = cost_ns, bool(self.after), is_fusable, is_last
            self.after = functools.partial(self.stream.pacer.note, *told)
        is_awaited = inference.specs is None or op.checked or op.outlives
        self.is_plain = len(specs) == 1 and not (inference.is_several or is_awaited)
        # Where the worker keeps its definition, or 0. Only the stream's packer touches it.
        self.slot = 0

    @property
    def planned(self) -> Planned:
        return self, next(iter(self.result_specs), None)

    def enqueue(self, results: Sequence[Handle], operands: list[Any], scope: CancelScope) -> None:
        """Queue the op on a prepared stream. Each operand is a tensor's id or a constant."""
        self.stream.put([self, *map(_id_of, results), *operands, scope])
        if self.after:
            self.after()


def _require_within(allowed: Limits, inference: Inference, arrays: list[Array]) -> None:
    for ndim in [x.ndim for x in inference.specs or ()] + [x.ndim for x in arrays]:
        limits.require_rank(ndim, allowed.rank)
    # The rest of a message may be taken by other ops and their arrays.
    most = (allowed.message_bytes - _SHARED_MESSAGE_BYTES) // _OPERAND_BYTES
    if inference.definition.operands + inference.definition.results > most:
        raise ResourceExhaustedError(
            f"an op has at most {most} operands and results here (--max-message-size)"
        )


def remember(cache: dict[Any, Any], key: Hashable, value: object) -> None:
    if len(cache) >= _REMEMBERED:
        cache.clear()
    cache[key] = value


def forget_all() -> None:
    plans.clear()
    shared_plans.clear()
    adapted.clear()
    spread_plans.clear()
    forget_specs()


def scalar_key(value: Any) -> object:
    """All that inference may know of a scalar operand. None for anything else."""
    kind = type(value)
    if kind is float or kind is bool or kind is complex:
        return kind
    if kind is int:
        return value.bit_length() if value >= 0 else ~(~value).bit_length()
    if isinstance(value, np.integer) and kind is not np.timedelta64:
        return kind, scalar_key(int(value))
    return kind if isinstance(value, np.inexact | np.bool) else None


def attributes_key(attributes: Mapping[str, Any]) -> object:
    if not attributes:
        return None
    key: list[object] = [*attributes]
    for value in attributes.values():
        # The commonest are spelt out, since a call takes a twentieth of an op's time.
        kind = type(value)
        is_own_key = kind in _OWN_KEYS or (kind is tuple and _OWN_KEYS.issuperset(map(type, value)))
        key.append(value if is_own_key else attribute_key(value))
    return tuple(key)


def attribute_key(value: Any) -> object:
    """Tells apart what a dict would not: 1, 1.0 and True, and 0.0 and -0.0."""
    kind = type(value)
    if value is None or kind is int or kind is str or value is Ellipsis:
        return value
    if kind is bool:
        return kind, value
    if isinstance(value, tuple):
        return tuple([each if type(each) is int else attribute_key(each) for each in value])
    if isinstance(value, np.dtype):
        return kind, value.isnative
    if kind is slice:
        return kind, attribute_key((value.start, value.stop, value.step))
    if isinstance(value, float | complex | np.generic):
        return kind, np.asarray(value).tobytes()
    raise TypeError(f"an op cannot take a {kind.__name__} here: {value!r:.80}")


def infer(op: Op, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Inference:
    """Raises what NumPy would. An operand is a tensor, a spec, a scalar or a NumPy array."""
    abstract = [_abstract(operand) for operand in operands]
    key = (
        op,
        *[each if type(each) is Spec else scalar_key(each) for each in abstract],
        attributes_key(attributes),
    )
    inference = _inferences.get(key)
    if inference is None:
        plain = {k: v if k in op.typed_attributes else _plain(v) for k, v in attributes.items()}
        inference = _infer_anew(op, abstract, plain)
        remember(_inferences, key, inference)
    return inference


def _abstract(operand: Any) -> Spec | Scalar:
    if isinstance(operand, Handle):
        return operand._spec
    if isinstance(operand, np.ndarray):
        return Spec(operand.shape, canonical(operand.dtype))
    scalar: Scalar = operand
    return scalar


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, tuple):
        return tuple(map(_plain, attribute))
    return attribute.item() if isinstance(attribute, np.integer | np.bool | np.str_) else attribute


def _infer_anew(op: Op, operands: list[Spec | Scalar], attributes: dict[str, Any]) -> Inference:
    if len(operands) > limits.OPERANDS:
        raise ValueError(f"an op takes at most {limits.OPERANDS} operands, not {len(operands)}")
    for operand in operands:
        if type(operand) is not Spec:
            # The sending thread must never meet a value that it cannot write.
            codec.write_value(operand, pb.Value())
    inferred = op.infer(*operands, **attributes)
    if isinstance(inferred, DataDependent):
        specs, results, is_several = None, inferred.results, inferred.results != 1
    else:
        specs = inferred if isinstance(inferred, list) else [inferred]
        specs = [
            s._replace(shape=tuple(map(int, s.shape)), dtype=canonical(s.dtype)) for s in specs
        ]
        specs = [scalars.with_scalar_flag(spec, op, operands, attributes) for spec in specs]
        results, is_several = len(specs), isinstance(inferred, list)
    definition = pb.Definition(
        role=pb.Definition.ASSIGNS if op.assigns else _ROLES[op.effect],
        shared_assignments=op.shared_assignments,
        op=ops.key_of(op),
        plugin_version=ops.loaded_version(op) if op in ops.from_plugins else 0,
        operands=len(operands),
        results=results,
        outlives=op.outlives,
        cost_ns=op.estimate_ns(operands, attributes, inferred),
        result_bytes=sum(spec.nbytes for spec in specs or ()),
        package=str(getattr(op.kernel, "__module__", "")).partition(".")[0],
    )
    if isinstance(inferred, DataDependent) and 0 < inferred.most_bytes < _BOUNDED_BYTES:
        definition.result_bytes, definition.serves_many_shapes = inferred.most_bytes, True
    for name, value in attributes.items():
        codec.write_value(value, definition.attributes[name])
    if definition.ByteSize() > limits.ATTRIBUTE_BYTES // 2 or results > limits.OPERANDS:
        raise ValueError(f"the arguments of {op.name} are too long. Pass long lists as tensors.")
    return Inference(specs, is_several, definition)
