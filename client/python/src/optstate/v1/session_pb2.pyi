from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from optstate.v1 import state_pb2 as _state_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Durability(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DURABILITY_UNSPECIFIED: _ClassVar[Durability]
    DURABILITY_STEP: _ClassVar[Durability]
    DURABILITY_CHECKPOINT: _ClassVar[Durability]
DURABILITY_UNSPECIFIED: Durability
DURABILITY_STEP: Durability
DURABILITY_CHECKPOINT: Durability

class Session(_message.Message):
    __slots__ = ("name", "id", "rule", "position", "tensor_count", "parameter_count", "state_bytes", "create_time", "update_time", "settings", "parent", "node", "damage", "groups", "tensors", "timeline_cause", "kept", "checkpoints", "stored_bytes", "round", "whole_step")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TENSOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_COUNT_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    UPDATE_TIME_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_CAUSE_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WHOLE_STEP_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    rule: str
    position: Position
    tensor_count: int
    parameter_count: int
    state_bytes: int
    create_time: _timestamp_pb2.Timestamp
    update_time: _timestamp_pb2.Timestamp
    settings: Settings
    parent: Parent
    node: str
    damage: str
    groups: _containers.RepeatedCompositeFieldContainer[_state_pb2.Hyperparameters]
    tensors: _containers.RepeatedCompositeFieldContainer[_state_pb2.Tensor]
    timeline_cause: str
    kept: _containers.RepeatedCompositeFieldContainer[StepRange]
    checkpoints: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    stored_bytes: int
    round: Round
    whole_step: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., rule: _Optional[str] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., tensor_count: _Optional[int] = ..., parameter_count: _Optional[int] = ..., state_bytes: _Optional[int] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., update_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., parent: _Optional[_Union[Parent, _Mapping]] = ..., node: _Optional[str] = ..., damage: _Optional[str] = ..., groups: _Optional[_Iterable[_Union[_state_pb2.Hyperparameters, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[_state_pb2.Tensor, _Mapping]]] = ..., timeline_cause: _Optional[str] = ..., kept: _Optional[_Iterable[_Union[StepRange, _Mapping]]] = ..., checkpoints: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ..., stored_bytes: _Optional[int] = ..., round: _Optional[_Union[Round, _Mapping]] = ..., whole_step: _Optional[int] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("step", "timeline")
    STEP_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    step: int
    timeline: str
    def __init__(self, step: _Optional[int] = ..., timeline: _Optional[str] = ...) -> None: ...

class Point(_message.Message):
    __slots__ = ("step", "checkpoint", "whole")
    STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    step: int
    checkpoint: str
    whole: bool
    def __init__(self, step: _Optional[int] = ..., checkpoint: _Optional[str] = ..., whole: bool = ...) -> None: ...

class RequestId(_message.Message):
    __slots__ = ("writer", "number")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    writer: str
    number: int
    def __init__(self, writer: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class Settings(_message.Message):
    __slots__ = ("durability", "retention", "rounds")
    DURABILITY_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    durability: Durability
    retention: Retention
    rounds: Rounds
    def __init__(self, durability: _Optional[_Union[Durability, str]] = ..., retention: _Optional[_Union[Retention, _Mapping]] = ..., rounds: _Optional[_Union[Rounds, _Mapping]] = ...) -> None: ...

class Retention(_message.Message):
    __slots__ = ("bytes", "snapshots")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    snapshots: int
    def __init__(self, bytes: _Optional[int] = ..., snapshots: _Optional[int] = ...) -> None: ...

class Rounds(_message.Message):
    __slots__ = ("workers", "quorum", "deadline", "max_staleness")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    QUORUM_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
    workers: int
    quorum: int
    deadline: _duration_pb2.Duration
    max_staleness: int
    def __init__(self, workers: _Optional[int] = ..., quorum: _Optional[int] = ..., deadline: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., max_staleness: _Optional[int] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("step", "contributed", "missing", "unnamed", "deadline")
    STEP_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTED_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    UNNAMED_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    step: int
    contributed: _containers.RepeatedScalarFieldContainer[str]
    missing: _containers.RepeatedScalarFieldContainer[str]
    unnamed: int
    deadline: _timestamp_pb2.Timestamp
    def __init__(self, step: _Optional[int] = ..., contributed: _Optional[_Iterable[str]] = ..., missing: _Optional[_Iterable[str]] = ..., unnamed: _Optional[int] = ..., deadline: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Parent(_message.Message):
    __slots__ = ("session", "step")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    session: str
    step: int
    def __init__(self, session: _Optional[str] = ..., step: _Optional[int] = ...) -> None: ...

class StepRange(_message.Message):
    __slots__ = ("first", "last")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    first: int
    last: int
    def __init__(self, first: _Optional[int] = ..., last: _Optional[int] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("name", "step", "create_time", "automatic")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    AUTOMATIC_FIELD_NUMBER: _ClassVar[int]
    name: str
    step: int
    create_time: _timestamp_pb2.Timestamp
    automatic: bool
    def __init__(self, name: _Optional[str] = ..., step: _Optional[int] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., automatic: bool = ...) -> None: ...

class StepSummary(_message.Message):
    __slots__ = ("position", "time", "gradient_norm", "velocity_norm", "displacement_norm", "lr", "metrics", "contributors")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_NORM_FIELD_NUMBER: _ClassVar[int]
    VELOCITY_NORM_FIELD_NUMBER: _ClassVar[int]
    DISPLACEMENT_NORM_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTORS_FIELD_NUMBER: _ClassVar[int]
    position: Position
    time: _timestamp_pb2.Timestamp
    gradient_norm: float
    velocity_norm: float
    displacement_norm: float
    lr: float
    metrics: _containers.ScalarMap[str, float]
    contributors: _containers.RepeatedCompositeFieldContainer[Contributor]
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., gradient_norm: _Optional[float] = ..., velocity_norm: _Optional[float] = ..., displacement_norm: _Optional[float] = ..., lr: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., contributors: _Optional[_Iterable[_Union[Contributor, _Mapping]]] = ...) -> None: ...

class Contributor(_message.Message):
    __slots__ = ("worker", "weight", "step")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    worker: str
    weight: float
    step: int
    def __init__(self, worker: _Optional[str] = ..., weight: _Optional[float] = ..., step: _Optional[int] = ...) -> None: ...
