from afield_proto.v1 import stream_pb2 as _stream_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("name", "incarnation", "address", "host", "pid", "devices", "cores", "memories", "socket", "allows_code", "is_held_up")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    MEMORIES_FIELD_NUMBER: _ClassVar[int]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_CODE_FIELD_NUMBER: _ClassVar[int]
    IS_HELD_UP_FIELD_NUMBER: _ClassVar[int]
    name: str
    incarnation: int
    address: str
    host: str
    pid: int
    devices: _containers.RepeatedScalarFieldContainer[str]
    cores: str
    memories: _containers.RepeatedScalarFieldContainer[str]
    socket: LocalSocket
    allows_code: bool
    is_held_up: bool
    def __init__(self, name: _Optional[str] = ..., incarnation: _Optional[int] = ..., address: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., cores: _Optional[str] = ..., memories: _Optional[_Iterable[str]] = ..., socket: _Optional[_Union[LocalSocket, _Mapping]] = ..., allows_code: bool = ..., is_held_up: bool = ...) -> None: ...

class LocalSocket(_message.Message):
    __slots__ = ("pid", "descriptor", "name")
    PID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    pid: int
    descriptor: int
    name: str
    def __init__(self, pid: _Optional[int] = ..., descriptor: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("id", "workers", "losses", "complete", "coordinator")
    ID_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_FIELD_NUMBER: _ClassVar[int]
    id: int
    workers: _containers.RepeatedCompositeFieldContainer[WorkerInfo]
    losses: _containers.RepeatedCompositeFieldContainer[_stream_pb2.Loss]
    complete: bool
    coordinator: int
    def __init__(self, id: _Optional[int] = ..., workers: _Optional[_Iterable[_Union[WorkerInfo, _Mapping]]] = ..., losses: _Optional[_Iterable[_Union[_stream_pb2.Loss, _Mapping]]] = ..., complete: bool = ..., coordinator: _Optional[int] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("context_id", "context_key", "duration_s", "client", "limits", "shared_memory", "retention_s", "process", "name", "generation", "run")
    CONTEXT_ID_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_KEY_FIELD_NUMBER: _ClassVar[int]
    DURATION_S_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    RETENTION_S_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    context_id: int
    context_key: bytes
    duration_s: float
    client: str
    limits: Limits
    shared_memory: bool
    retention_s: float
    process: Process
    name: str
    generation: int
    run: int
    def __init__(self, context_id: _Optional[int] = ..., context_key: _Optional[bytes] = ..., duration_s: _Optional[float] = ..., client: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., shared_memory: bool = ..., retention_s: _Optional[float] = ..., process: _Optional[_Union[Process, _Mapping]] = ..., name: _Optional[str] = ..., generation: _Optional[int] = ..., run: _Optional[int] = ...) -> None: ...

class Process(_message.Message):
    __slots__ = ("namespace", "pid", "start_ticks")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    START_TICKS_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    pid: int
    start_ticks: int
    def __init__(self, namespace: _Optional[str] = ..., pid: _Optional[int] = ..., start_ticks: _Optional[int] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("message_bytes", "queued_bytes", "rank", "definitions")
    MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    DEFINITIONS_FIELD_NUMBER: _ClassVar[int]
    message_bytes: int
    queued_bytes: int
    rank: int
    definitions: int
    def __init__(self, message_bytes: _Optional[int] = ..., queued_bytes: _Optional[int] = ..., rank: _Optional[int] = ..., definitions: _Optional[int] = ...) -> None: ...

class CreateContextRequest(_message.Message):
    __slots__ = ("lease_s", "client", "shared_memory", "process", "name", "run")
    LEASE_S_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    lease_s: float
    client: str
    shared_memory: bool
    process: Process
    name: str
    run: int
    def __init__(self, lease_s: _Optional[float] = ..., client: _Optional[str] = ..., shared_memory: bool = ..., process: _Optional[_Union[Process, _Mapping]] = ..., name: _Optional[str] = ..., run: _Optional[int] = ...) -> None: ...

class ContextGrant(_message.Message):
    __slots__ = ("lease", "view", "kept")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    view: View
    kept: _containers.RepeatedCompositeFieldContainer[_stream_pb2.KeptTensor]
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., view: _Optional[_Union[View, _Mapping]] = ..., kept: _Optional[_Iterable[_Union[_stream_pb2.KeptTensor, _Mapping]]] = ...) -> None: ...

class Renewal(_message.Message):
    __slots__ = ("lease", "coordinator", "view_id", "liveness")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_FIELD_NUMBER: _ClassVar[int]
    VIEW_ID_FIELD_NUMBER: _ClassVar[int]
    LIVENESS_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    coordinator: int
    view_id: int
    liveness: LivenessReport
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., coordinator: _Optional[int] = ..., view_id: _Optional[int] = ..., liveness: _Optional[_Union[LivenessReport, _Mapping]] = ...) -> None: ...

class LivenessReport(_message.Message):
    __slots__ = ("workers", "contexts", "delay_s")
    class WorkersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    class ContextsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    DELAY_S_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.ScalarMap[int, float]
    contexts: _containers.ScalarMap[int, float]
    delay_s: float
    def __init__(self, workers: _Optional[_Mapping[int, float]] = ..., contexts: _Optional[_Mapping[int, float]] = ..., delay_s: _Optional[float] = ...) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("context_id", "context_key", "scopes", "interrupt", "workers")
    CONTEXT_ID_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_KEY_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    INTERRUPT_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    context_id: int
    context_key: bytes
    scopes: _containers.RepeatedCompositeFieldContainer[_stream_pb2.Scope]
    interrupt: _stream_pb2.Failure
    workers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, context_id: _Optional[int] = ..., context_key: _Optional[bytes] = ..., scopes: _Optional[_Iterable[_Union[_stream_pb2.Scope, _Mapping]]] = ..., interrupt: _Optional[_Union[_stream_pb2.Failure, _Mapping]] = ..., workers: _Optional[_Iterable[int]] = ...) -> None: ...

class CancelReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EvictRequest(_message.Message):
    __slots__ = ("context_id", "reason")
    CONTEXT_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    context_id: int
    reason: str
    def __init__(self, context_id: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class EvictReply(_message.Message):
    __slots__ = ("unconfirmed",)
    UNCONFIRMED_FIELD_NUMBER: _ClassVar[int]
    unconfirmed: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, unconfirmed: _Optional[_Iterable[str]] = ...) -> None: ...

class NamedContext(_message.Message):
    __slots__ = ("name", "generation", "is_held", "is_busy", "tensors", "run", "usage")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    IS_HELD_FIELD_NUMBER: _ClassVar[int]
    IS_BUSY_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    name: str
    generation: int
    is_held: bool
    is_busy: bool
    tensors: _containers.RepeatedCompositeFieldContainer[_stream_pb2.KeptTensor]
    run: Run
    usage: _stream_pb2.Usage
    def __init__(self, name: _Optional[str] = ..., generation: _Optional[int] = ..., is_held: bool = ..., is_busy: bool = ..., tensors: _Optional[_Iterable[_Union[_stream_pb2.KeptTensor, _Mapping]]] = ..., run: _Optional[_Union[Run, _Mapping]] = ..., usage: _Optional[_Union[_stream_pb2.Usage, _Mapping]] = ...) -> None: ...

class NameOrder(_message.Message):
    __slots__ = ("name", "action", "generation", "reason", "tensors", "run", "kills")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        LOOK: _ClassVar[NameOrder.Action]
        FENCE: _ClassVar[NameOrder.Action]
        CANCEL: _ClassVar[NameOrder.Action]
        CANCEL_LEFT_WORK: _ClassVar[NameOrder.Action]
        DISCARD: _ClassVar[NameOrder.Action]
        UNKEEP: _ClassVar[NameOrder.Action]
    LOOK: NameOrder.Action
    FENCE: NameOrder.Action
    CANCEL: NameOrder.Action
    CANCEL_LEFT_WORK: NameOrder.Action
    DISCARD: NameOrder.Action
    UNKEEP: NameOrder.Action
    NAME_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    KILLS_FIELD_NUMBER: _ClassVar[int]
    name: str
    action: NameOrder.Action
    generation: int
    reason: str
    tensors: _containers.RepeatedCompositeFieldContainer[_stream_pb2.KeptTensor]
    run: int
    kills: bool
    def __init__(self, name: _Optional[str] = ..., action: _Optional[_Union[NameOrder.Action, str]] = ..., generation: _Optional[int] = ..., reason: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[_stream_pb2.KeptTensor, _Mapping]]] = ..., run: _Optional[int] = ..., kills: bool = ...) -> None: ...

class OrderReply(_message.Message):
    __slots__ = ("parts", "unconfirmed", "context_id")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    UNCONFIRMED_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_ID_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[NamedContext]
    unconfirmed: _containers.RepeatedScalarFieldContainer[str]
    context_id: int
    def __init__(self, parts: _Optional[_Iterable[_Union[NamedContext, _Mapping]]] = ..., unconfirmed: _Optional[_Iterable[str]] = ..., context_id: _Optional[int] = ...) -> None: ...

class UnkeepRequest(_message.Message):
    __slots__ = ("lease", "tensors")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    tensors: _containers.RepeatedCompositeFieldContainer[_stream_pb2.KeptTensor]
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[_stream_pb2.KeptTensor, _Mapping]]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("id", "name", "generation", "script", "client", "is_detached", "is_unnamed", "worker", "worker_name", "state", "exit_status", "reason", "age_s", "took_s")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RUNNING: _ClassVar[Run.State]
        EXITED: _ClassVar[Run.State]
        CANCELLED: _ClassVar[Run.State]
        LOST: _ClassVar[Run.State]
    RUNNING: Run.State
    EXITED: Run.State
    CANCELLED: Run.State
    LOST: Run.State
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    IS_DETACHED_FIELD_NUMBER: _ClassVar[int]
    IS_UNNAMED_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WORKER_NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    EXIT_STATUS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    TOOK_S_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    generation: int
    script: str
    client: str
    is_detached: bool
    is_unnamed: bool
    worker: int
    worker_name: str
    state: Run.State
    exit_status: int
    reason: str
    age_s: float
    took_s: float
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., generation: _Optional[int] = ..., script: _Optional[str] = ..., client: _Optional[str] = ..., is_detached: bool = ..., is_unnamed: bool = ..., worker: _Optional[int] = ..., worker_name: _Optional[str] = ..., state: _Optional[_Union[Run.State, str]] = ..., exit_status: _Optional[int] = ..., reason: _Optional[str] = ..., age_s: _Optional[float] = ..., took_s: _Optional[float] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("run", "files", "arguments", "folder", "address", "spread")
    RUN_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    run: Run
    files: bytes
    arguments: _containers.RepeatedScalarFieldContainer[bytes]
    folder: str
    address: str
    spread: bool
    def __init__(self, run: _Optional[_Union[Run, _Mapping]] = ..., files: _Optional[bytes] = ..., arguments: _Optional[_Iterable[bytes]] = ..., folder: _Optional[str] = ..., address: _Optional[str] = ..., spread: bool = ...) -> None: ...

class RunQuery(_message.Message):
    __slots__ = ("name", "run", "worker", "offset", "wait_s", "is_owner", "is_heartbeat", "is_last")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    WAIT_S_FIELD_NUMBER: _ClassVar[int]
    IS_OWNER_FIELD_NUMBER: _ClassVar[int]
    IS_HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    name: str
    run: int
    worker: int
    offset: int
    wait_s: float
    is_owner: bool
    is_heartbeat: bool
    is_last: bool
    def __init__(self, name: _Optional[str] = ..., run: _Optional[int] = ..., worker: _Optional[int] = ..., offset: _Optional[int] = ..., wait_s: _Optional[float] = ..., is_owner: bool = ..., is_heartbeat: bool = ..., is_last: bool = ...) -> None: ...

class RunOutput(_message.Message):
    __slots__ = ("run", "offset", "chunks", "has_more")
    class Chunk(_message.Message):
        __slots__ = ("data", "is_error")
        DATA_FIELD_NUMBER: _ClassVar[int]
        IS_ERROR_FIELD_NUMBER: _ClassVar[int]
        data: bytes
        is_error: bool
        def __init__(self, data: _Optional[bytes] = ..., is_error: bool = ...) -> None: ...
    RUN_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    run: Run
    offset: int
    chunks: _containers.RepeatedCompositeFieldContainer[RunOutput.Chunk]
    has_more: bool
    def __init__(self, run: _Optional[_Union[Run, _Mapping]] = ..., offset: _Optional[int] = ..., chunks: _Optional[_Iterable[_Union[RunOutput.Chunk, _Mapping]]] = ..., has_more: bool = ...) -> None: ...

class SurveyRequest(_message.Message):
    __slots__ = ("lease", "then", "workers")
    class Then(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NOTHING: _ClassVar[SurveyRequest.Then]
        END: _ClassVar[SurveyRequest.Then]
        ABANDON: _ClassVar[SurveyRequest.Then]
    NOTHING: SurveyRequest.Then
    END: SurveyRequest.Then
    ABANDON: SurveyRequest.Then
    LEASE_FIELD_NUMBER: _ClassVar[int]
    THEN_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    then: SurveyRequest.Then
    workers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., then: _Optional[_Union[SurveyRequest.Then, str]] = ..., workers: _Optional[_Iterable[int]] = ...) -> None: ...

class QueuedWork(_message.Message):
    __slots__ = ("ops", "is_needed", "shared_assignments", "arrived_words")
    OPS_FIELD_NUMBER: _ClassVar[int]
    IS_NEEDED_FIELD_NUMBER: _ClassVar[int]
    SHARED_ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_WORDS_FIELD_NUMBER: _ClassVar[int]
    ops: int
    is_needed: bool
    shared_assignments: int
    arrived_words: int
    def __init__(self, ops: _Optional[int] = ..., is_needed: bool = ..., shared_assignments: _Optional[int] = ..., arrived_words: _Optional[int] = ...) -> None: ...

class SurveyReply(_message.Message):
    __slots__ = ("by_worker", "complete")
    class ByWorkerEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: QueuedWork
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[QueuedWork, _Mapping]] = ...) -> None: ...
    BY_WORKER_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    by_worker: _containers.MessageMap[int, QueuedWork]
    complete: bool
    def __init__(self, by_worker: _Optional[_Mapping[int, QueuedWork]] = ..., complete: bool = ...) -> None: ...

class AdmitRequest(_message.Message):
    __slots__ = ("lease", "worker")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    worker: int
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., worker: _Optional[int] = ...) -> None: ...

class WorkerReport(_message.Message):
    __slots__ = ("info", "contexts", "view_id", "leaving", "evicted_contexts", "liveness", "named_context", "named_contexts", "fences", "roll_call", "names")
    class FencesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    INFO_FIELD_NUMBER: _ClassVar[int]
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    VIEW_ID_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    EVICTED_CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    LIVENESS_FIELD_NUMBER: _ClassVar[int]
    NAMED_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    NAMED_CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    FENCES_FIELD_NUMBER: _ClassVar[int]
    ROLL_CALL_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    info: WorkerInfo
    contexts: _containers.RepeatedCompositeFieldContainer[Lease]
    view_id: int
    leaving: bool
    evicted_contexts: _containers.RepeatedScalarFieldContainer[int]
    liveness: LivenessReport
    named_context: NamedContext
    named_contexts: _containers.RepeatedCompositeFieldContainer[NamedContext]
    fences: _containers.ScalarMap[str, int]
    roll_call: int
    names: NameNews
    def __init__(self, info: _Optional[_Union[WorkerInfo, _Mapping]] = ..., contexts: _Optional[_Iterable[_Union[Lease, _Mapping]]] = ..., view_id: _Optional[int] = ..., leaving: bool = ..., evicted_contexts: _Optional[_Iterable[int]] = ..., liveness: _Optional[_Union[LivenessReport, _Mapping]] = ..., named_context: _Optional[_Union[NamedContext, _Mapping]] = ..., named_contexts: _Optional[_Iterable[_Union[NamedContext, _Mapping]]] = ..., fences: _Optional[_Mapping[str, int]] = ..., roll_call: _Optional[int] = ..., names: _Optional[_Union[NameNews, _Mapping]] = ...) -> None: ...

class Directive(_message.Message):
    __slots__ = ("view_id", "ended_contexts", "sharers", "dormant_contexts", "roll_call", "names")
    class EndedContextsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    class SharersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VIEW_ID_FIELD_NUMBER: _ClassVar[int]
    ENDED_CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    SHARERS_FIELD_NUMBER: _ClassVar[int]
    DORMANT_CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    ROLL_CALL_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    view_id: int
    ended_contexts: _containers.ScalarMap[int, str]
    sharers: _containers.ScalarMap[str, int]
    dormant_contexts: _containers.RepeatedScalarFieldContainer[int]
    roll_call: int
    names: NameNews
    def __init__(self, view_id: _Optional[int] = ..., ended_contexts: _Optional[_Mapping[int, str]] = ..., sharers: _Optional[_Mapping[str, int]] = ..., dormant_contexts: _Optional[_Iterable[int]] = ..., roll_call: _Optional[int] = ..., names: _Optional[_Union[NameNews, _Mapping]] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("container", "name", "is_resource", "instance", "worker", "worker_name", "spec", "loss")
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_RESOURCE_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WORKER_NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    container: str
    name: str
    is_resource: bool
    instance: int
    worker: int
    worker_name: str
    spec: _stream_pb2.Spec
    loss: str
    def __init__(self, container: _Optional[str] = ..., name: _Optional[str] = ..., is_resource: bool = ..., instance: _Optional[int] = ..., worker: _Optional[int] = ..., worker_name: _Optional[str] = ..., spec: _Optional[_Union[_stream_pb2.Spec, _Mapping]] = ..., loss: _Optional[str] = ...) -> None: ...

class NameRequest(_message.Message):
    __slots__ = ("action", "holding")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FIND: _ClassVar[NameRequest.Action]
        CLAIM: _ClassVar[NameRequest.Action]
        CLAIM_BESIDE: _ClassVar[NameRequest.Action]
        RELEASE: _ClassVar[NameRequest.Action]
        DISCARD: _ClassVar[NameRequest.Action]
        EXPLAIN: _ClassVar[NameRequest.Action]
    FIND: NameRequest.Action
    CLAIM: NameRequest.Action
    CLAIM_BESIDE: NameRequest.Action
    RELEASE: NameRequest.Action
    DISCARD: NameRequest.Action
    EXPLAIN: NameRequest.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    HOLDING_FIELD_NUMBER: _ClassVar[int]
    action: NameRequest.Action
    holding: Holding
    def __init__(self, action: _Optional[_Union[NameRequest.Action, str]] = ..., holding: _Optional[_Union[Holding, _Mapping]] = ...) -> None: ...

class NameReply(_message.Message):
    __slots__ = ("holder", "not_yet", "absence")
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    NOT_YET_FIELD_NUMBER: _ClassVar[int]
    ABSENCE_FIELD_NUMBER: _ClassVar[int]
    holder: Holding
    not_yet: bool
    absence: str
    def __init__(self, holder: _Optional[_Union[Holding, _Mapping]] = ..., not_yet: bool = ..., absence: _Optional[str] = ...) -> None: ...

class NameNews(_message.Message):
    __slots__ = ("held", "heard", "is_whole", "refused")
    HELD_FIELD_NUMBER: _ClassVar[int]
    HEARD_FIELD_NUMBER: _ClassVar[int]
    IS_WHOLE_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    held: _containers.RepeatedCompositeFieldContainer[Holding]
    heard: _containers.RepeatedCompositeFieldContainer[Holding]
    is_whole: bool
    refused: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, held: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ..., heard: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ..., is_whole: bool = ..., refused: _Optional[_Iterable[int]] = ...) -> None: ...

class Values(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("info", "answered", "threads", "contexts", "activities", "totals", "recent_failures", "memory_limit_bytes", "cpu_s", "container_bytes", "reserved_bytes", "named_contexts", "silent_s", "last_answer", "last_answer_age_s")
    class ContextsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _stream_pb2.Usage
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_stream_pb2.Usage, _Mapping]] = ...) -> None: ...
    class ActivitiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _stream_pb2.Activity
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_stream_pb2.Activity, _Mapping]] = ...) -> None: ...
    class ContainerBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ReservedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    INFO_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITIES_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    RECENT_FAILURES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    NAMED_CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    SILENT_S_FIELD_NUMBER: _ClassVar[int]
    LAST_ANSWER_FIELD_NUMBER: _ClassVar[int]
    LAST_ANSWER_AGE_S_FIELD_NUMBER: _ClassVar[int]
    info: WorkerInfo
    answered: bool
    threads: int
    contexts: _containers.MessageMap[int, _stream_pb2.Usage]
    activities: _containers.MessageMap[int, _stream_pb2.Activity]
    totals: Totals
    recent_failures: _containers.RepeatedCompositeFieldContainer[RecentFailure]
    memory_limit_bytes: int
    cpu_s: float
    container_bytes: _containers.ScalarMap[str, int]
    reserved_bytes: _containers.ScalarMap[int, int]
    named_contexts: _containers.RepeatedCompositeFieldContainer[NamedContext]
    silent_s: float
    last_answer: WorkerStatus
    last_answer_age_s: float
    def __init__(self, info: _Optional[_Union[WorkerInfo, _Mapping]] = ..., answered: bool = ..., threads: _Optional[int] = ..., contexts: _Optional[_Mapping[int, _stream_pb2.Usage]] = ..., activities: _Optional[_Mapping[int, _stream_pb2.Activity]] = ..., totals: _Optional[_Union[Totals, _Mapping]] = ..., recent_failures: _Optional[_Iterable[_Union[RecentFailure, _Mapping]]] = ..., memory_limit_bytes: _Optional[int] = ..., cpu_s: _Optional[float] = ..., container_bytes: _Optional[_Mapping[str, int]] = ..., reserved_bytes: _Optional[_Mapping[int, int]] = ..., named_contexts: _Optional[_Iterable[_Union[NamedContext, _Mapping]]] = ..., silent_s: _Optional[float] = ..., last_answer: _Optional[_Union[WorkerStatus, _Mapping]] = ..., last_answer_age_s: _Optional[float] = ...) -> None: ...

class Absence(_message.Message):
    __slots__ = ("worker", "reason", "age_s", "clears_in_s")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    CLEARS_IN_S_FIELD_NUMBER: _ClassVar[int]
    worker: WorkerStatus
    reason: str
    age_s: float
    clears_in_s: float
    def __init__(self, worker: _Optional[_Union[WorkerStatus, _Mapping]] = ..., reason: _Optional[str] = ..., age_s: _Optional[float] = ..., clears_in_s: _Optional[float] = ...) -> None: ...

class Totals(_message.Message):
    __slots__ = ("ops", "failures", "sent_bytes", "received_bytes")
    OPS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    ops: int
    failures: int
    sent_bytes: int
    received_bytes: int
    def __init__(self, ops: _Optional[int] = ..., failures: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., received_bytes: _Optional[int] = ...) -> None: ...

class RecentFailure(_message.Message):
    __slots__ = ("age_s", "count", "kind", "message", "context_id", "worker", "op", "site", "client")
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    age_s: float
    count: int
    kind: str
    message: str
    context_id: int
    worker: str
    op: str
    site: str
    client: str
    def __init__(self, age_s: _Optional[float] = ..., count: _Optional[int] = ..., kind: _Optional[str] = ..., message: _Optional[str] = ..., context_id: _Optional[int] = ..., worker: _Optional[str] = ..., op: _Optional[str] = ..., site: _Optional[str] = ..., client: _Optional[str] = ...) -> None: ...

class ContextStatus(_message.Message):
    __slots__ = ("id", "client", "lease_s", "silent_s", "workers", "name")
    ID_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    LEASE_S_FIELD_NUMBER: _ClassVar[int]
    SILENT_S_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    id: int
    client: str
    lease_s: float
    silent_s: float
    workers: _containers.RepeatedScalarFieldContainer[int]
    name: str
    def __init__(self, id: _Optional[int] = ..., client: _Optional[str] = ..., lease_s: _Optional[float] = ..., silent_s: _Optional[float] = ..., workers: _Optional[_Iterable[int]] = ..., name: _Optional[str] = ...) -> None: ...

class ClusterStatus(_message.Message):
    __slots__ = ("view_id", "workers", "contexts", "recent_failures", "absences", "expected_workers", "is_settling", "named", "lost_named_contexts")
    VIEW_ID_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    RECENT_FAILURES_FIELD_NUMBER: _ClassVar[int]
    ABSENCES_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_WORKERS_FIELD_NUMBER: _ClassVar[int]
    IS_SETTLING_FIELD_NUMBER: _ClassVar[int]
    NAMED_FIELD_NUMBER: _ClassVar[int]
    LOST_NAMED_CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    view_id: int
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    contexts: _containers.RepeatedCompositeFieldContainer[ContextStatus]
    recent_failures: _containers.RepeatedCompositeFieldContainer[RecentFailure]
    absences: _containers.RepeatedCompositeFieldContainer[Absence]
    expected_workers: int
    is_settling: bool
    named: _containers.RepeatedCompositeFieldContainer[Holding]
    lost_named_contexts: _containers.RepeatedCompositeFieldContainer[NamedContext]
    def __init__(self, view_id: _Optional[int] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., contexts: _Optional[_Iterable[_Union[ContextStatus, _Mapping]]] = ..., recent_failures: _Optional[_Iterable[_Union[RecentFailure, _Mapping]]] = ..., absences: _Optional[_Iterable[_Union[Absence, _Mapping]]] = ..., expected_workers: _Optional[int] = ..., is_settling: bool = ..., named: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ..., lost_named_contexts: _Optional[_Iterable[_Union[NamedContext, _Mapping]]] = ...) -> None: ...
