from google.protobuf import duration_pb2 as _duration_pb2
from optstate.v1 import session_pb2 as _session_pb2
from optstate.v1 import state_pb2 as _state_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StepRequest(_message.Message):
    __slots__ = ("header", "chunks", "more", "share", "lend")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    LEND_FIELD_NUMBER: _ClassVar[int]
    header: StepHeader
    chunks: _containers.RepeatedCompositeFieldContainer[_state_pb2.Chunk]
    more: bool
    share: bool
    lend: _state_pb2.Extent
    def __init__(self, header: _Optional[_Union[StepHeader, _Mapping]] = ..., chunks: _Optional[_Iterable[_Union[_state_pb2.Chunk, _Mapping]]] = ..., more: bool = ..., share: bool = ..., lend: _Optional[_Union[_state_pb2.Extent, _Mapping]] = ...) -> None: ...

class SharedOffer(_message.Message):
    __slots__ = ("socket",)
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    socket: str
    def __init__(self, socket: _Optional[str] = ...) -> None: ...

class StepHeader(_message.Message):
    __slots__ = ("session", "step", "timeline", "id", "hyperparameters", "groups", "add_tensors", "remove_tensors", "restart", "extra", "metrics", "amend", "unfinished", "noised", "reply_slots", "reply_format", "worker", "weight", "inner_steps", "wait_for", "pipelined", "norm", "follow_rewinds")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    ADD_TENSORS_FIELD_NUMBER: _ClassVar[int]
    REMOVE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    RESTART_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    AMEND_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    NOISED_FIELD_NUMBER: _ClassVar[int]
    REPLY_SLOTS_FIELD_NUMBER: _ClassVar[int]
    REPLY_FORMAT_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    INNER_STEPS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_FIELD_NUMBER: _ClassVar[int]
    PIPELINED_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_REWINDS_FIELD_NUMBER: _ClassVar[int]
    session: str
    step: int
    timeline: str
    id: _session_pb2.RequestId
    hyperparameters: _state_pb2.Hyperparameters
    groups: _containers.RepeatedCompositeFieldContainer[_state_pb2.Hyperparameters]
    add_tensors: _containers.RepeatedCompositeFieldContainer[_state_pb2.Tensor]
    remove_tensors: _containers.RepeatedScalarFieldContainer[str]
    restart: bool
    extra: bytes
    metrics: _containers.ScalarMap[str, float]
    amend: bool
    unfinished: bool
    noised: bool
    reply_slots: _containers.RepeatedScalarFieldContainer[_state_pb2.Slot]
    reply_format: _state_pb2.Format
    worker: str
    weight: float
    inner_steps: int
    wait_for: _duration_pb2.Duration
    pipelined: bool
    norm: float
    follow_rewinds: bool
    def __init__(self, session: _Optional[str] = ..., step: _Optional[int] = ..., timeline: _Optional[str] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., hyperparameters: _Optional[_Union[_state_pb2.Hyperparameters, _Mapping]] = ..., groups: _Optional[_Iterable[_Union[_state_pb2.Hyperparameters, _Mapping]]] = ..., add_tensors: _Optional[_Iterable[_Union[_state_pb2.Tensor, _Mapping]]] = ..., remove_tensors: _Optional[_Iterable[str]] = ..., restart: bool = ..., extra: _Optional[bytes] = ..., metrics: _Optional[_Mapping[str, float]] = ..., amend: bool = ..., unfinished: bool = ..., noised: bool = ..., reply_slots: _Optional[_Iterable[_Union[_state_pb2.Slot, str]]] = ..., reply_format: _Optional[_Union[_state_pb2.Format, _Mapping]] = ..., worker: _Optional[str] = ..., weight: _Optional[float] = ..., inner_steps: _Optional[int] = ..., wait_for: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., pipelined: bool = ..., norm: _Optional[float] = ..., follow_rewinds: bool = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ("chunks", "commit", "waiting", "offer", "returned", "wants_more", "discard")
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    WANTS_MORE_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[_state_pb2.Chunk]
    commit: Commit
    waiting: _session_pb2.Round
    offer: SharedOffer
    returned: _state_pb2.Extent
    wants_more: bool
    discard: bool
    def __init__(self, chunks: _Optional[_Iterable[_Union[_state_pb2.Chunk, _Mapping]]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., waiting: _Optional[_Union[_session_pb2.Round, _Mapping]] = ..., offer: _Optional[_Union[SharedOffer, _Mapping]] = ..., returned: _Optional[_Union[_state_pb2.Extent, _Mapping]] = ..., wants_more: bool = ..., discard: bool = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("position", "summary", "repeated", "late", "groups", "tensor_count", "outcome", "notice")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    position: _session_pb2.Position
    summary: _session_pb2.StepSummary
    repeated: bool
    late: bool
    groups: _containers.RepeatedCompositeFieldContainer[_state_pb2.Hyperparameters]
    tensor_count: int
    outcome: _session_pb2.Outcome
    notice: str
    def __init__(self, position: _Optional[_Union[_session_pb2.Position, _Mapping]] = ..., summary: _Optional[_Union[_session_pb2.StepSummary, _Mapping]] = ..., repeated: bool = ..., late: bool = ..., groups: _Optional[_Iterable[_Union[_state_pb2.Hyperparameters, _Mapping]]] = ..., tensor_count: _Optional[int] = ..., outcome: _Optional[_Union[_session_pb2.Outcome, str]] = ..., notice: _Optional[str] = ...) -> None: ...
