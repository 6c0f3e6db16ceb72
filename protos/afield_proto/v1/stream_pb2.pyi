from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FrameKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FRAME_KIND_UNSPECIFIED: _ClassVar[FrameKind]
    HELLO: _ClassVar[FrameKind]
    ACK: _ClassVar[FrameKind]
    ENVELOPE: _ClassVar[FrameKind]
    CHUNK: _ClassVar[FrameKind]
    END: _ClassVar[FrameKind]
    BATCH: _ClassVar[FrameKind]
    ARRAYS: _ClassVar[FrameKind]
    PART: _ClassVar[FrameKind]

class FrameFlag(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FRAME_FLAG_UNSPECIFIED: _ClassVar[FrameFlag]
    MOVING: _ClassVar[FrameFlag]
    TIMED: _ClassVar[FrameFlag]

class Opcode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPCODE_UNSPECIFIED: _ClassVar[Opcode]
    DEFINE: _ClassVar[Opcode]
    ENTER: _ClassVar[Opcode]
    RETIRE: _ClassVar[Opcode]
    SYNC: _ClassVar[Opcode]
    DESCRIBE: _ClassVar[Opcode]
    READ: _ClassVar[Opcode]
    SEND: _ClassVar[Opcode]
    RECEIVE: _ClassVar[Opcode]
    MEASURE: _ClassVar[Opcode]
    WAIT: _ClassVar[Opcode]
    RAISED: _ClassVar[Opcode]
    CHECK: _ClassVar[Opcode]
    AT: _ClassVar[Opcode]
    RECORD: _ClassVar[Opcode]
    COLLECT: _ClassVar[Opcode]
    RECEIVE_ON: _ClassVar[Opcode]
    ALIAS: _ClassVar[Opcode]
    AUDIT: _ClassVar[Opcode]
    SETTLE: _ClassVar[Opcode]
    OVERTAKE: _ClassVar[Opcode]
    JOINT: _ClassVar[Opcode]
    FIRST_SLOT: _ClassVar[Opcode]
FRAME_KIND_UNSPECIFIED: FrameKind
HELLO: FrameKind
ACK: FrameKind
ENVELOPE: FrameKind
CHUNK: FrameKind
END: FrameKind
BATCH: FrameKind
ARRAYS: FrameKind
PART: FrameKind
FRAME_FLAG_UNSPECIFIED: FrameFlag
MOVING: FrameFlag
TIMED: FrameFlag
OPCODE_UNSPECIFIED: Opcode
DEFINE: Opcode
ENTER: Opcode
RETIRE: Opcode
SYNC: Opcode
DESCRIBE: Opcode
READ: Opcode
SEND: Opcode
RECEIVE: Opcode
MEASURE: Opcode
WAIT: Opcode
RAISED: Opcode
CHECK: Opcode
AT: Opcode
RECORD: Opcode
COLLECT: Opcode
RECEIVE_ON: Opcode
ALIAS: Opcode
AUDIT: Opcode
SETTLE: Opcode
OVERTAKE: Opcode
JOINT: Opcode
FIRST_SLOT: Opcode

class Frame(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Hello(_message.Message):
    __slots__ = ("context_id", "context_key", "worker", "peer", "epoch", "resume")
    CONTEXT_ID_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_KEY_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    context_id: int
    context_key: bytes
    worker: int
    peer: int
    epoch: int
    resume: bool
    def __init__(self, context_id: _Optional[int] = ..., context_key: _Optional[bytes] = ..., worker: _Optional[int] = ..., peer: _Optional[int] = ..., epoch: _Optional[int] = ..., resume: bool = ...) -> None: ...

class Envelope(_message.Message):
    __slots__ = ("scopes", "batches", "incidents", "answers", "payloads", "losses", "abandoned", "outputs", "probes", "verdicts", "returned", "kept", "inquiries", "activities", "kept_tensors", "receipts", "farewells", "kept_writes")
    class KeptWritesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    INCIDENTS_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    INQUIRIES_FIELD_NUMBER: _ClassVar[int]
    ACTIVITIES_FIELD_NUMBER: _ClassVar[int]
    KEPT_TENSORS_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    FAREWELLS_FIELD_NUMBER: _ClassVar[int]
    KEPT_WRITES_FIELD_NUMBER: _ClassVar[int]
    scopes: _containers.RepeatedCompositeFieldContainer[Scope]
    batches: _containers.RepeatedCompositeFieldContainer[Batch]
    incidents: _containers.RepeatedCompositeFieldContainer[Incident]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    payloads: _containers.RepeatedCompositeFieldContainer[Payload]
    losses: _containers.RepeatedCompositeFieldContainer[Loss]
    abandoned: _containers.RepeatedCompositeFieldContainer[Abandoned]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    probes: _containers.RepeatedCompositeFieldContainer[Segment]
    verdicts: _containers.RepeatedScalarFieldContainer[bool]
    returned: _containers.RepeatedScalarFieldContainer[str]
    kept: _containers.RepeatedScalarFieldContainer[str]
    inquiries: _containers.RepeatedScalarFieldContainer[bool]
    activities: _containers.RepeatedCompositeFieldContainer[Activity]
    kept_tensors: _containers.RepeatedCompositeFieldContainer[KeptTensor]
    receipts: _containers.RepeatedScalarFieldContainer[int]
    farewells: _containers.RepeatedScalarFieldContainer[bool]
    kept_writes: _containers.ScalarMap[int, int]
    def __init__(self, scopes: _Optional[_Iterable[_Union[Scope, _Mapping]]] = ..., batches: _Optional[_Iterable[_Union[Batch, _Mapping]]] = ..., incidents: _Optional[_Iterable[_Union[Incident, _Mapping]]] = ..., answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., payloads: _Optional[_Iterable[_Union[Payload, _Mapping]]] = ..., losses: _Optional[_Iterable[_Union[Loss, _Mapping]]] = ..., abandoned: _Optional[_Iterable[_Union[Abandoned, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., probes: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., verdicts: _Optional[_Iterable[bool]] = ..., returned: _Optional[_Iterable[str]] = ..., kept: _Optional[_Iterable[str]] = ..., inquiries: _Optional[_Iterable[bool]] = ..., activities: _Optional[_Iterable[_Union[Activity, _Mapping]]] = ..., kept_tensors: _Optional[_Iterable[_Union[KeptTensor, _Mapping]]] = ..., receipts: _Optional[_Iterable[int]] = ..., farewells: _Optional[_Iterable[bool]] = ..., kept_writes: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("words", "definitions", "constants", "sites")
    WORDS_FIELD_NUMBER: _ClassVar[int]
    DEFINITIONS_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    words: bytes
    definitions: _containers.RepeatedCompositeFieldContainer[Definition]
    constants: _containers.RepeatedCompositeFieldContainer[Value]
    sites: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, words: _Optional[bytes] = ..., definitions: _Optional[_Iterable[_Union[Definition, _Mapping]]] = ..., constants: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., sites: _Optional[_Iterable[str]] = ...) -> None: ...

class Definition(_message.Message):
    __slots__ = ("op", "attributes", "operands", "results", "integers", "site", "cost_ns", "result_bytes", "serves_many_shapes", "package", "plugin_version", "device", "role", "shared_assignments", "rebinds", "outlives", "is_joint")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COMPUTES: _ClassVar[Definition.Role]
        VIEWS: _ClassVar[Definition.Role]
        WRITES: _ClassVar[Definition.Role]
        ASSIGNS: _ClassVar[Definition.Role]
    COMPUTES: Definition.Role
    VIEWS: Definition.Role
    WRITES: Definition.Role
    ASSIGNS: Definition.Role
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    COST_NS_FIELD_NUMBER: _ClassVar[int]
    RESULT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SERVES_MANY_SHAPES_FIELD_NUMBER: _ClassVar[int]
    PACKAGE_FIELD_NUMBER: _ClassVar[int]
    PLUGIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SHARED_ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    REBINDS_FIELD_NUMBER: _ClassVar[int]
    OUTLIVES_FIELD_NUMBER: _ClassVar[int]
    IS_JOINT_FIELD_NUMBER: _ClassVar[int]
    op: str
    attributes: _containers.MessageMap[str, Value]
    operands: int
    results: int
    integers: int
    site: str
    cost_ns: float
    result_bytes: float
    serves_many_shapes: bool
    package: str
    plugin_version: int
    device: int
    role: Definition.Role
    shared_assignments: int
    rebinds: bool
    outlives: bool
    is_joint: bool
    def __init__(self, op: _Optional[str] = ..., attributes: _Optional[_Mapping[str, Value]] = ..., operands: _Optional[int] = ..., results: _Optional[int] = ..., integers: _Optional[int] = ..., site: _Optional[str] = ..., cost_ns: _Optional[float] = ..., result_bytes: _Optional[float] = ..., serves_many_shapes: bool = ..., package: _Optional[str] = ..., plugin_version: _Optional[int] = ..., device: _Optional[int] = ..., role: _Optional[_Union[Definition.Role, str]] = ..., shared_assignments: _Optional[int] = ..., rebinds: bool = ..., outlives: bool = ..., is_joint: bool = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("boolean", "integer", "big_integer", "real", "complex", "typed_scalar", "text", "dtype", "tuple", "slice", "ellipsis", "array")
    class Values(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Value]
        def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...
    class Complex(_message.Message):
        __slots__ = ("real", "imag")
        REAL_FIELD_NUMBER: _ClassVar[int]
        IMAG_FIELD_NUMBER: _ClassVar[int]
        real: float
        imag: float
        def __init__(self, real: _Optional[float] = ..., imag: _Optional[float] = ...) -> None: ...
    class TypedScalar(_message.Message):
        __slots__ = ("dtype", "data")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        dtype: str
        data: bytes
        def __init__(self, dtype: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...
    class SmallArray(_message.Message):
        __slots__ = ("spec", "data")
        SPEC_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        spec: bytes
        data: bytes
        def __init__(self, spec: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...
    BOOLEAN_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    BIG_INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_FIELD_NUMBER: _ClassVar[int]
    TYPED_SCALAR_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    ELLIPSIS_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    boolean: bool
    integer: int
    big_integer: bytes
    real: float
    complex: Value.Complex
    typed_scalar: Value.TypedScalar
    text: str
    dtype: str
    tuple: Value.Values
    slice: Value.Values
    ellipsis: bool
    array: Value.SmallArray
    def __init__(self, boolean: bool = ..., integer: _Optional[int] = ..., big_integer: _Optional[bytes] = ..., real: _Optional[float] = ..., complex: _Optional[_Union[Value.Complex, _Mapping]] = ..., typed_scalar: _Optional[_Union[Value.TypedScalar, _Mapping]] = ..., text: _Optional[str] = ..., dtype: _Optional[str] = ..., tuple: _Optional[_Union[Value.Values, _Mapping]] = ..., slice: _Optional[_Union[Value.Values, _Mapping]] = ..., ellipsis: bool = ..., array: _Optional[_Union[Value.SmallArray, _Mapping]] = ...) -> None: ...

class Scope(_message.Message):
    __slots__ = ("id", "parent", "timeout_s", "fail_fast", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    FAIL_FAST_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: int
    parent: int
    timeout_s: float
    fail_fast: bool
    reason: Failure
    def __init__(self, id: _Optional[int] = ..., parent: _Optional[int] = ..., timeout_s: _Optional[float] = ..., fail_fast: bool = ..., reason: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Spec(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Payload(_message.Message):
    __slots__ = ("id", "spec", "order", "data", "failure", "segment")
    ID_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    id: int
    spec: Spec
    order: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    failure: Failure
    segment: Segment
    def __init__(self, id: _Optional[int] = ..., spec: _Optional[_Union[Spec, _Mapping]] = ..., order: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., segment: _Optional[_Union[Segment, _Mapping]] = ...) -> None: ...

class KeptTensor(_message.Message):
    __slots__ = ("key", "id", "slot", "piece", "generation", "sequence", "worker", "worker_name", "spec", "device", "is_readonly", "is_scalar", "is_view", "storage", "variable", "group", "whole", "loss", "has_failed")
    class Variable(_message.Message):
        __slots__ = ("name", "container", "instance")
        NAME_FIELD_NUMBER: _ClassVar[int]
        CONTAINER_FIELD_NUMBER: _ClassVar[int]
        INSTANCE_FIELD_NUMBER: _ClassVar[int]
        name: str
        container: str
        instance: int
        def __init__(self, name: _Optional[str] = ..., container: _Optional[str] = ..., instance: _Optional[int] = ...) -> None: ...
    class Group(_message.Message):
        __slots__ = ("workers", "devices", "spread_above", "is_default")
        WORKERS_FIELD_NUMBER: _ClassVar[int]
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        SPREAD_ABOVE_FIELD_NUMBER: _ClassVar[int]
        IS_DEFAULT_FIELD_NUMBER: _ClassVar[int]
        workers: _containers.RepeatedScalarFieldContainer[int]
        devices: _containers.RepeatedScalarFieldContainer[int]
        spread_above: int
        is_default: bool
        def __init__(self, workers: _Optional[_Iterable[int]] = ..., devices: _Optional[_Iterable[int]] = ..., spread_above: _Optional[int] = ..., is_default: bool = ...) -> None: ...
    class Piece(_message.Message):
        __slots__ = ("index", "count", "axis", "whole", "memory", "writes")
        INDEX_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        AXIS_FIELD_NUMBER: _ClassVar[int]
        WHOLE_FIELD_NUMBER: _ClassVar[int]
        MEMORY_FIELD_NUMBER: _ClassVar[int]
        WRITES_FIELD_NUMBER: _ClassVar[int]
        index: int
        count: int
        axis: int
        whole: Spec
        memory: int
        writes: int
        def __init__(self, index: _Optional[int] = ..., count: _Optional[int] = ..., axis: _Optional[int] = ..., whole: _Optional[_Union[Spec, _Mapping]] = ..., memory: _Optional[int] = ..., writes: _Optional[int] = ...) -> None: ...
    class Whole(_message.Message):
        __slots__ = ("is_readonly", "is_scalar", "is_view", "storages", "owner_shape", "owner_itemsize", "owner_axis", "is_owner", "order", "strides")
        IS_READONLY_FIELD_NUMBER: _ClassVar[int]
        IS_SCALAR_FIELD_NUMBER: _ClassVar[int]
        IS_VIEW_FIELD_NUMBER: _ClassVar[int]
        STORAGES_FIELD_NUMBER: _ClassVar[int]
        OWNER_SHAPE_FIELD_NUMBER: _ClassVar[int]
        OWNER_ITEMSIZE_FIELD_NUMBER: _ClassVar[int]
        OWNER_AXIS_FIELD_NUMBER: _ClassVar[int]
        IS_OWNER_FIELD_NUMBER: _ClassVar[int]
        ORDER_FIELD_NUMBER: _ClassVar[int]
        STRIDES_FIELD_NUMBER: _ClassVar[int]
        is_readonly: bool
        is_scalar: bool
        is_view: bool
        storages: _containers.RepeatedScalarFieldContainer[int]
        owner_shape: _containers.RepeatedScalarFieldContainer[int]
        owner_itemsize: int
        owner_axis: int
        is_owner: bool
        order: _containers.RepeatedScalarFieldContainer[int]
        strides: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, is_readonly: bool = ..., is_scalar: bool = ..., is_view: bool = ..., storages: _Optional[_Iterable[int]] = ..., owner_shape: _Optional[_Iterable[int]] = ..., owner_itemsize: _Optional[int] = ..., owner_axis: _Optional[int] = ..., is_owner: bool = ..., order: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WORKER_NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    IS_READONLY_FIELD_NUMBER: _ClassVar[int]
    IS_SCALAR_FIELD_NUMBER: _ClassVar[int]
    IS_VIEW_FIELD_NUMBER: _ClassVar[int]
    STORAGE_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    HAS_FAILED_FIELD_NUMBER: _ClassVar[int]
    key: str
    id: int
    slot: int
    piece: KeptTensor.Piece
    generation: int
    sequence: int
    worker: int
    worker_name: str
    spec: Spec
    device: int
    is_readonly: bool
    is_scalar: bool
    is_view: bool
    storage: int
    variable: KeptTensor.Variable
    group: KeptTensor.Group
    whole: KeptTensor.Whole
    loss: str
    has_failed: bool
    def __init__(self, key: _Optional[str] = ..., id: _Optional[int] = ..., slot: _Optional[int] = ..., piece: _Optional[_Union[KeptTensor.Piece, _Mapping]] = ..., generation: _Optional[int] = ..., sequence: _Optional[int] = ..., worker: _Optional[int] = ..., worker_name: _Optional[str] = ..., spec: _Optional[_Union[Spec, _Mapping]] = ..., device: _Optional[int] = ..., is_readonly: bool = ..., is_scalar: bool = ..., is_view: bool = ..., storage: _Optional[int] = ..., variable: _Optional[_Union[KeptTensor.Variable, _Mapping]] = ..., group: _Optional[_Union[KeptTensor.Group, _Mapping]] = ..., whole: _Optional[_Union[KeptTensor.Whole, _Mapping]] = ..., loss: _Optional[str] = ..., has_failed: bool = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("pid", "descriptor", "name")
    PID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    pid: int
    descriptor: int
    name: str
    def __init__(self, pid: _Optional[int] = ..., descriptor: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("id", "kind", "message", "op", "site", "worker", "traceback", "skipped_writes", "covers")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_WRITES_FIELD_NUMBER: _ClassVar[int]
    COVERS_FIELD_NUMBER: _ClassVar[int]
    id: int
    kind: str
    message: str
    op: str
    site: str
    worker: str
    traceback: str
    skipped_writes: int
    covers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., kind: _Optional[str] = ..., message: _Optional[str] = ..., op: _Optional[str] = ..., site: _Optional[str] = ..., worker: _Optional[str] = ..., traceback: _Optional[str] = ..., skipped_writes: _Optional[int] = ..., covers: _Optional[_Iterable[int]] = ...) -> None: ...

class Incident(_message.Message):
    __slots__ = ("failure", "scopes", "first_hand")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    FIRST_HAND_FIELD_NUMBER: _ClassVar[int]
    failure: Failure
    scopes: _containers.RepeatedScalarFieldContainer[int]
    first_hand: bool
    def __init__(self, failure: _Optional[_Union[Failure, _Mapping]] = ..., scopes: _Optional[_Iterable[int]] = ..., first_hand: bool = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("request", "spec", "usage", "failure", "lost_writes", "timeline", "skipping")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    LOST_WRITES_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    SKIPPING_FIELD_NUMBER: _ClassVar[int]
    request: int
    spec: Spec
    usage: Usage
    failure: Failure
    lost_writes: LostWrites
    timeline: Timeline
    skipping: _containers.RepeatedCompositeFieldContainer[Failure]
    def __init__(self, request: _Optional[int] = ..., spec: _Optional[_Union[Spec, _Mapping]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., lost_writes: _Optional[_Union[LostWrites, _Mapping]] = ..., timeline: _Optional[_Union[Timeline, _Mapping]] = ..., skipping: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ...) -> None: ...

class LostWrites(_message.Message):
    __slots__ = ("are_any", "shares", "is_raised", "is_broken")
    ARE_ANY_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    IS_RAISED_FIELD_NUMBER: _ClassVar[int]
    IS_BROKEN_FIELD_NUMBER: _ClassVar[int]
    are_any: bool
    shares: int
    is_raised: bool
    is_broken: bool
    def __init__(self, are_any: bool = ..., shares: _Optional[int] = ..., is_raised: bool = ..., is_broken: bool = ...) -> None: ...

class Activity(_message.Message):
    __slots__ = ("ops", "busy", "op", "site", "running_s", "arrived_bytes", "arriving_bytes")
    OPS_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    RUNNING_S_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    ARRIVING_BYTES_FIELD_NUMBER: _ClassVar[int]
    ops: int
    busy: bool
    op: str
    site: str
    running_s: float
    arrived_bytes: int
    arriving_bytes: int
    def __init__(self, ops: _Optional[int] = ..., busy: bool = ..., op: _Optional[str] = ..., site: _Optional[str] = ..., running_s: _Optional[float] = ..., arrived_bytes: _Optional[int] = ..., arriving_bytes: _Optional[int] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("kind", "start_ns", "end_ns", "op", "site", "failure", "bytes", "transfer", "peer", "fused")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KERNEL: _ClassVar[Span.Kind]
        SEND: _ClassVar[Span.Kind]
        RECEIVE: _ClassVar[Span.Kind]
        IDLE: _ClassVar[Span.Kind]
    KERNEL: Span.Kind
    SEND: Span.Kind
    RECEIVE: Span.Kind
    IDLE: Span.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    START_NS_FIELD_NUMBER: _ClassVar[int]
    END_NS_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    FUSED_FIELD_NUMBER: _ClassVar[int]
    kind: Span.Kind
    start_ns: int
    end_ns: int
    op: str
    site: str
    failure: str
    bytes: int
    transfer: int
    peer: int
    fused: str
    def __init__(self, kind: _Optional[_Union[Span.Kind, str]] = ..., start_ns: _Optional[int] = ..., end_ns: _Optional[int] = ..., op: _Optional[str] = ..., site: _Optional[str] = ..., failure: _Optional[str] = ..., bytes: _Optional[int] = ..., transfer: _Optional[int] = ..., peer: _Optional[int] = ..., fused: _Optional[str] = ...) -> None: ...

class Timeline(_message.Message):
    __slots__ = ("spans", "dropped", "clock_ns")
    SPANS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    CLOCK_NS_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    dropped: int
    clock_ns: int
    def __init__(self, spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., dropped: _Optional[int] = ..., clock_ns: _Optional[int] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("live_tensors", "live_bytes")
    LIVE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    live_tensors: int
    live_bytes: int
    def __init__(self, live_tensors: _Optional[int] = ..., live_bytes: _Optional[int] = ...) -> None: ...

class Loss(_message.Message):
    __slots__ = ("incarnation", "reason")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    reason: str
    def __init__(self, incarnation: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Abandoned(_message.Message):
    __slots__ = ("tensor", "worker")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    worker: int
    def __init__(self, tensor: _Optional[int] = ..., worker: _Optional[int] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("text", "is_error")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IS_ERROR_FIELD_NUMBER: _ClassVar[int]
    text: str
    is_error: bool
    def __init__(self, text: _Optional[str] = ..., is_error: bool = ...) -> None: ...

class Program(_message.Message):
    __slots__ = ("batch", "inputs", "outputs", "commit_at")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_AT_FIELD_NUMBER: _ClassVar[int]
    batch: Batch
    inputs: int
    outputs: _containers.RepeatedScalarFieldContainer[int]
    commit_at: int
    def __init__(self, batch: _Optional[_Union[Batch, _Mapping]] = ..., inputs: _Optional[int] = ..., outputs: _Optional[_Iterable[int]] = ..., commit_at: _Optional[int] = ...) -> None: ...
