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

class Aggregate(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    AGGREGATE_UNSPECIFIED: _ClassVar[Aggregate]
    AGGREGATE_MEAN: _ClassVar[Aggregate]
    AGGREGATE_MEDIAN: _ClassVar[Aggregate]
    AGGREGATE_TRIMMED: _ClassVar[Aggregate]

class WorkerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_STATE_UNSPECIFIED: _ClassVar[WorkerState]
    WORKER_STATE_WORKING: _ClassVar[WorkerState]
    WORKER_STATE_SENDING: _ClassVar[WorkerState]
    WORKER_STATE_WAITING: _ClassVar[WorkerState]
    WORKER_STATE_SILENT: _ClassVar[WorkerState]
    WORKER_STATE_LEFT: _ClassVar[WorkerState]

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_COUNTED: _ClassVar[Outcome]
    OUTCOME_LATE: _ClassVar[Outcome]
    OUTCOME_OUTLIER: _ClassVar[Outcome]
    OUTCOME_REWOUND: _ClassVar[Outcome]
    OUTCOME_REFUSED: _ClassVar[Outcome]
    OUTCOME_WITHDRAWN: _ClassVar[Outcome]
DURABILITY_UNSPECIFIED: Durability
DURABILITY_STEP: Durability
DURABILITY_CHECKPOINT: Durability
AGGREGATE_UNSPECIFIED: Aggregate
AGGREGATE_MEAN: Aggregate
AGGREGATE_MEDIAN: Aggregate
AGGREGATE_TRIMMED: Aggregate
WORKER_STATE_UNSPECIFIED: WorkerState
WORKER_STATE_WORKING: WorkerState
WORKER_STATE_SENDING: WorkerState
WORKER_STATE_WAITING: WorkerState
WORKER_STATE_SILENT: WorkerState
WORKER_STATE_LEFT: WorkerState
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_COUNTED: Outcome
OUTCOME_LATE: Outcome
OUTCOME_OUTLIER: Outcome
OUTCOME_REWOUND: Outcome
OUTCOME_REFUSED: Outcome
OUTCOME_WITHDRAWN: Outcome

class Session(_message.Message):
    __slots__ = ("name", "id", "rule", "position", "tensor_count", "parameter_count", "state_bytes", "create_time", "update_time", "settings", "parent", "node", "damage", "groups", "tensors", "timeline_cause", "kept", "checkpoints", "stored_bytes", "round", "whole_step", "last_replacement", "noised_steps")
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
    LAST_REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    NOISED_STEPS_FIELD_NUMBER: _ClassVar[int]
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
    last_replacement: Replacement
    noised_steps: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., rule: _Optional[str] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., tensor_count: _Optional[int] = ..., parameter_count: _Optional[int] = ..., state_bytes: _Optional[int] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., update_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., parent: _Optional[_Union[Parent, _Mapping]] = ..., node: _Optional[str] = ..., damage: _Optional[str] = ..., groups: _Optional[_Iterable[_Union[_state_pb2.Hyperparameters, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[_state_pb2.Tensor, _Mapping]]] = ..., timeline_cause: _Optional[str] = ..., kept: _Optional[_Iterable[_Union[StepRange, _Mapping]]] = ..., checkpoints: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ..., stored_bytes: _Optional[int] = ..., round: _Optional[_Union[Round, _Mapping]] = ..., whole_step: _Optional[int] = ..., last_replacement: _Optional[_Union[Replacement, _Mapping]] = ..., noised_steps: _Optional[int] = ...) -> None: ...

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
    __slots__ = ("bytes", "snapshots", "keep_every", "keep_best")
    class KeepBestEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    KEEP_EVERY_FIELD_NUMBER: _ClassVar[int]
    KEEP_BEST_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    snapshots: int
    keep_every: int
    keep_best: _containers.ScalarMap[str, str]
    def __init__(self, bytes: _Optional[int] = ..., snapshots: _Optional[int] = ..., keep_every: _Optional[int] = ..., keep_best: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Rounds(_message.Message):
    __slots__ = ("workers", "quorum", "deadline", "max_staleness", "worker_timeout", "aggregate", "trim", "clip", "max_weight", "outlier", "wire", "fragments", "declared")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    QUORUM_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
    WORKER_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    AGGREGATE_FIELD_NUMBER: _ClassVar[int]
    TRIM_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    MAX_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    OUTLIER_FIELD_NUMBER: _ClassVar[int]
    WIRE_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    DECLARED_FIELD_NUMBER: _ClassVar[int]
    workers: int
    quorum: int
    deadline: _duration_pb2.Duration
    max_staleness: int
    worker_timeout: _duration_pb2.Duration
    aggregate: Aggregate
    trim: float
    clip: float
    max_weight: float
    outlier: float
    wire: _state_pb2.DType
    fragments: int
    declared: Rounds
    def __init__(self, workers: _Optional[int] = ..., quorum: _Optional[int] = ..., deadline: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., max_staleness: _Optional[int] = ..., worker_timeout: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., aggregate: _Optional[_Union[Aggregate, str]] = ..., trim: _Optional[float] = ..., clip: _Optional[float] = ..., max_weight: _Optional[float] = ..., outlier: _Optional[float] = ..., wire: _Optional[_Union[_state_pb2.DType, str]] = ..., fragments: _Optional[int] = ..., declared: _Optional[_Union[Rounds, _Mapping]] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("step", "contributed", "missing", "unnamed", "deadline", "quorum", "open_time", "absent", "advice")
    STEP_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTED_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    UNNAMED_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    QUORUM_FIELD_NUMBER: _ClassVar[int]
    OPEN_TIME_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    step: int
    contributed: _containers.RepeatedScalarFieldContainer[str]
    missing: _containers.RepeatedScalarFieldContainer[str]
    unnamed: int
    deadline: _timestamp_pb2.Timestamp
    quorum: int
    open_time: _timestamp_pb2.Timestamp
    absent: _containers.RepeatedCompositeFieldContainer[Worker]
    advice: str
    def __init__(self, step: _Optional[int] = ..., contributed: _Optional[_Iterable[str]] = ..., missing: _Optional[_Iterable[str]] = ..., unnamed: _Optional[int] = ..., deadline: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., quorum: _Optional[int] = ..., open_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., absent: _Optional[_Iterable[_Union[Worker, _Mapping]]] = ..., advice: _Optional[str] = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ("name", "state", "since", "heard_time", "counted", "left_out", "inner_steps", "last", "unlisted")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    HEARD_TIME_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    INNER_STEPS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    UNLISTED_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: WorkerState
    since: _timestamp_pb2.Timestamp
    heard_time: _timestamp_pb2.Timestamp
    counted: int
    left_out: int
    inner_steps: int
    last: Contributor
    unlisted: _containers.RepeatedCompositeFieldContainer[Contributor]
    def __init__(self, name: _Optional[str] = ..., state: _Optional[_Union[WorkerState, str]] = ..., since: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., heard_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., counted: _Optional[int] = ..., left_out: _Optional[int] = ..., inner_steps: _Optional[int] = ..., last: _Optional[_Union[Contributor, _Mapping]] = ..., unlisted: _Optional[_Iterable[_Union[Contributor, _Mapping]]] = ...) -> None: ...

class Parent(_message.Message):
    __slots__ = ("session", "step", "id")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    session: str
    step: int
    id: str
    def __init__(self, session: _Optional[str] = ..., step: _Optional[int] = ..., id: _Optional[str] = ...) -> None: ...

class Replacement(_message.Message):
    __slots__ = ("cause", "time", "from_step", "to_step")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    FROM_STEP_FIELD_NUMBER: _ClassVar[int]
    TO_STEP_FIELD_NUMBER: _ClassVar[int]
    cause: str
    time: _timestamp_pb2.Timestamp
    from_step: int
    to_step: int
    def __init__(self, cause: _Optional[str] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., from_step: _Optional[int] = ..., to_step: _Optional[int] = ...) -> None: ...

class StepRange(_message.Message):
    __slots__ = ("first", "last")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    first: int
    last: int
    def __init__(self, first: _Optional[int] = ..., last: _Optional[int] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("name", "step", "create_time", "automatic", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    AUTOMATIC_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    step: int
    create_time: _timestamp_pb2.Timestamp
    automatic: bool
    value: float
    def __init__(self, name: _Optional[str] = ..., step: _Optional[int] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., automatic: bool = ..., value: _Optional[float] = ...) -> None: ...

class StepSummary(_message.Message):
    __slots__ = ("position", "time", "gradient_norm", "velocity_norm", "displacement_norm", "lr", "metrics", "contributors", "left_out")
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
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    position: Position
    time: _timestamp_pb2.Timestamp
    gradient_norm: float
    velocity_norm: float
    displacement_norm: float
    lr: float
    metrics: _containers.ScalarMap[str, float]
    contributors: _containers.RepeatedCompositeFieldContainer[Contributor]
    left_out: _containers.RepeatedCompositeFieldContainer[Contributor]
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., gradient_norm: _Optional[float] = ..., velocity_norm: _Optional[float] = ..., displacement_norm: _Optional[float] = ..., lr: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., contributors: _Optional[_Iterable[_Union[Contributor, _Mapping]]] = ..., left_out: _Optional[_Iterable[_Union[Contributor, _Mapping]]] = ...) -> None: ...

class Contributor(_message.Message):
    __slots__ = ("worker", "weight", "step", "outcome", "reason", "inner_steps", "norm", "lateness", "metrics", "usual_norm")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    INNER_STEPS_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    LATENESS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    USUAL_NORM_FIELD_NUMBER: _ClassVar[int]
    worker: str
    weight: float
    step: int
    outcome: Outcome
    reason: str
    inner_steps: int
    norm: float
    lateness: _duration_pb2.Duration
    metrics: _containers.ScalarMap[str, float]
    usual_norm: float
    def __init__(self, worker: _Optional[str] = ..., weight: _Optional[float] = ..., step: _Optional[int] = ..., outcome: _Optional[_Union[Outcome, str]] = ..., reason: _Optional[str] = ..., inner_steps: _Optional[int] = ..., norm: _Optional[float] = ..., lateness: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., metrics: _Optional[_Mapping[str, float]] = ..., usual_norm: _Optional[float] = ...) -> None: ...
