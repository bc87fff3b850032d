from google.protobuf import duration_pb2 as _duration_pb2
from optstate.v1 import curve_pb2 as _curve_pb2
from optstate.v1 import save_pb2 as _save_pb2
from optstate.v1 import session_pb2 as _session_pb2
from optstate.v1 import state_pb2 as _state_pb2
from optstate.v1 import step_pb2 as _step_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CreateSessionRequest(_message.Message):
    __slots__ = ("session", "state", "settings", "id", "resume", "override")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    OVERRIDE_FIELD_NUMBER: _ClassVar[int]
    session: str
    state: _state_pb2.State
    settings: _session_pb2.Settings
    id: _session_pb2.RequestId
    resume: bool
    override: bool
    def __init__(self, session: _Optional[str] = ..., state: _Optional[_Union[_state_pb2.State, _Mapping]] = ..., settings: _Optional[_Union[_session_pb2.Settings, _Mapping]] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., resume: bool = ..., override: bool = ...) -> None: ...

class CreateSessionResponse(_message.Message):
    __slots__ = ("session", "resumed")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    session: _session_pb2.Session
    resumed: bool
    def __init__(self, session: _Optional[_Union[_session_pb2.Session, _Mapping]] = ..., resumed: bool = ...) -> None: ...

class GetSessionRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class GetSessionResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: _session_pb2.Session
    def __init__(self, session: _Optional[_Union[_session_pb2.Session, _Mapping]] = ...) -> None: ...

class LocateSessionRequest(_message.Message):
    __slots__ = ("session", "accept_outdated")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_OUTDATED_FIELD_NUMBER: _ClassVar[int]
    session: str
    accept_outdated: bool
    def __init__(self, session: _Optional[str] = ..., accept_outdated: bool = ...) -> None: ...

class LocateSessionResponse(_message.Message):
    __slots__ = ("node", "nodes", "outdated")
    NODE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTDATED_FIELD_NUMBER: _ClassVar[int]
    node: str
    nodes: _containers.RepeatedScalarFieldContainer[str]
    outdated: bool
    def __init__(self, node: _Optional[str] = ..., nodes: _Optional[_Iterable[str]] = ..., outdated: bool = ...) -> None: ...

class ListSessionsRequest(_message.Message):
    __slots__ = ("prefix", "page_size", "page_token", "with_quotas")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    WITH_QUOTAS_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    page_size: int
    page_token: str
    with_quotas: bool
    def __init__(self, prefix: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., with_quotas: bool = ...) -> None: ...

class ListSessionsResponse(_message.Message):
    __slots__ = ("sessions", "next_page_token", "quotas")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    QUOTAS_FIELD_NUMBER: _ClassVar[int]
    sessions: _containers.RepeatedCompositeFieldContainer[_session_pb2.Session]
    next_page_token: str
    quotas: _containers.RepeatedCompositeFieldContainer[Quota]
    def __init__(self, sessions: _Optional[_Iterable[_Union[_session_pb2.Session, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., quotas: _Optional[_Iterable[_Union[Quota, _Mapping]]] = ...) -> None: ...

class Quota(_message.Message):
    __slots__ = ("prefix", "bytes", "max_bytes", "sessions", "max_sessions")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    bytes: int
    max_bytes: int
    sessions: int
    max_sessions: int
    def __init__(self, prefix: _Optional[str] = ..., bytes: _Optional[int] = ..., max_bytes: _Optional[int] = ..., sessions: _Optional[int] = ..., max_sessions: _Optional[int] = ...) -> None: ...

class UpdateSessionRequest(_message.Message):
    __slots__ = ("session", "id", "retention", "rounds", "round_fields", "redeclare")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELDS_FIELD_NUMBER: _ClassVar[int]
    REDECLARE_FIELD_NUMBER: _ClassVar[int]
    session: str
    id: _session_pb2.RequestId
    retention: _session_pb2.Retention
    rounds: _session_pb2.Rounds
    round_fields: _containers.RepeatedScalarFieldContainer[str]
    redeclare: bool
    def __init__(self, session: _Optional[str] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., retention: _Optional[_Union[_session_pb2.Retention, _Mapping]] = ..., rounds: _Optional[_Union[_session_pb2.Rounds, _Mapping]] = ..., round_fields: _Optional[_Iterable[str]] = ..., redeclare: bool = ...) -> None: ...

class UpdateSessionResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: _session_pb2.Session
    def __init__(self, session: _Optional[_Union[_session_pb2.Session, _Mapping]] = ...) -> None: ...

class DeleteSessionRequest(_message.Message):
    __slots__ = ("session", "session_id")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    session: str
    session_id: str
    def __init__(self, session: _Optional[str] = ..., session_id: _Optional[str] = ...) -> None: ...

class DeleteSessionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DownloadStateRequest(_message.Message):
    __slots__ = ("session", "at", "slots", "format", "omit_values", "omit_worker_extra")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    OMIT_VALUES_FIELD_NUMBER: _ClassVar[int]
    OMIT_WORKER_EXTRA_FIELD_NUMBER: _ClassVar[int]
    session: str
    at: _session_pb2.Point
    slots: _containers.RepeatedScalarFieldContainer[_state_pb2.Slot]
    format: _state_pb2.Format
    omit_values: bool
    omit_worker_extra: bool
    def __init__(self, session: _Optional[str] = ..., at: _Optional[_Union[_session_pb2.Point, _Mapping]] = ..., slots: _Optional[_Iterable[_Union[_state_pb2.Slot, str]]] = ..., format: _Optional[_Union[_state_pb2.Format, _Mapping]] = ..., omit_values: bool = ..., omit_worker_extra: bool = ...) -> None: ...

class DownloadStateResponse(_message.Message):
    __slots__ = ("state", "position", "total_bytes", "whole_step")
    STATE_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    WHOLE_STEP_FIELD_NUMBER: _ClassVar[int]
    state: _state_pb2.State
    position: _session_pb2.Position
    total_bytes: int
    whole_step: int
    def __init__(self, state: _Optional[_Union[_state_pb2.State, _Mapping]] = ..., position: _Optional[_Union[_session_pb2.Position, _Mapping]] = ..., total_bytes: _Optional[int] = ..., whole_step: _Optional[int] = ...) -> None: ...

class UploadStateRequest(_message.Message):
    __slots__ = ("session", "state", "id", "if_different", "unfinished")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    IF_DIFFERENT_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    session: str
    state: _state_pb2.State
    id: _session_pb2.RequestId
    if_different: bool
    unfinished: bool
    def __init__(self, session: _Optional[str] = ..., state: _Optional[_Union[_state_pb2.State, _Mapping]] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., if_different: bool = ..., unfinished: bool = ...) -> None: ...

class UploadStateResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: _session_pb2.Session
    def __init__(self, session: _Optional[_Union[_session_pb2.Session, _Mapping]] = ...) -> None: ...

class GetDigestRequest(_message.Message):
    __slots__ = ("session", "at")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    session: str
    at: _session_pb2.Point
    def __init__(self, session: _Optional[str] = ..., at: _Optional[_Union[_session_pb2.Point, _Mapping]] = ...) -> None: ...

class GetDigestResponse(_message.Message):
    __slots__ = ("digest", "position")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    digest: str
    position: _session_pb2.Position
    def __init__(self, digest: _Optional[str] = ..., position: _Optional[_Union[_session_pb2.Position, _Mapping]] = ...) -> None: ...

class CreateCheckpointRequest(_message.Message):
    __slots__ = ("session", "name", "id", "replace")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    session: str
    name: str
    id: _session_pb2.RequestId
    replace: bool
    def __init__(self, session: _Optional[str] = ..., name: _Optional[str] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., replace: bool = ...) -> None: ...

class CreateCheckpointResponse(_message.Message):
    __slots__ = ("checkpoint",)
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    checkpoint: _session_pb2.Checkpoint
    def __init__(self, checkpoint: _Optional[_Union[_session_pb2.Checkpoint, _Mapping]] = ...) -> None: ...

class ListCheckpointsRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class ListCheckpointsResponse(_message.Message):
    __slots__ = ("checkpoints",)
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    checkpoints: _containers.RepeatedCompositeFieldContainer[_session_pb2.Checkpoint]
    def __init__(self, checkpoints: _Optional[_Iterable[_Union[_session_pb2.Checkpoint, _Mapping]]] = ...) -> None: ...

class DeleteCheckpointRequest(_message.Message):
    __slots__ = ("session", "name", "id")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    session: str
    name: str
    id: _session_pb2.RequestId
    def __init__(self, session: _Optional[str] = ..., name: _Optional[str] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ...) -> None: ...

class DeleteCheckpointResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RewindRequest(_message.Message):
    __slots__ = ("session", "to", "id")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    session: str
    to: _session_pb2.Point
    id: _session_pb2.RequestId
    def __init__(self, session: _Optional[str] = ..., to: _Optional[_Union[_session_pb2.Point, _Mapping]] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ...) -> None: ...

class RewindResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: _session_pb2.Session
    def __init__(self, session: _Optional[_Union[_session_pb2.Session, _Mapping]] = ...) -> None: ...

class Changes(_message.Message):
    __slots__ = ("rule", "convert_velocity", "zero_velocity", "hyperparameters", "groups")
    RULE_FIELD_NUMBER: _ClassVar[int]
    CONVERT_VELOCITY_FIELD_NUMBER: _ClassVar[int]
    ZERO_VELOCITY_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    rule: str
    convert_velocity: bool
    zero_velocity: bool
    hyperparameters: _state_pb2.Hyperparameters
    groups: _containers.RepeatedCompositeFieldContainer[_state_pb2.Hyperparameters]
    def __init__(self, rule: _Optional[str] = ..., convert_velocity: bool = ..., zero_velocity: bool = ..., hyperparameters: _Optional[_Union[_state_pb2.Hyperparameters, _Mapping]] = ..., groups: _Optional[_Iterable[_Union[_state_pb2.Hyperparameters, _Mapping]]] = ...) -> None: ...

class ForkRequest(_message.Message):
    __slots__ = ("session", "at", "new_session", "id", "changes", "settings")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    NEW_SESSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    session: str
    at: _session_pb2.Point
    new_session: str
    id: _session_pb2.RequestId
    changes: Changes
    settings: _session_pb2.Settings
    def __init__(self, session: _Optional[str] = ..., at: _Optional[_Union[_session_pb2.Point, _Mapping]] = ..., new_session: _Optional[str] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., changes: _Optional[_Union[Changes, _Mapping]] = ..., settings: _Optional[_Union[_session_pb2.Settings, _Mapping]] = ...) -> None: ...

class ForkResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: _session_pb2.Session
    def __init__(self, session: _Optional[_Union[_session_pb2.Session, _Mapping]] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("session", "at", "weights")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    session: str
    at: _session_pb2.Point
    weights: str
    def __init__(self, session: _Optional[str] = ..., at: _Optional[_Union[_session_pb2.Point, _Mapping]] = ..., weights: _Optional[str] = ...) -> None: ...

class ExportResponse(_message.Message):
    __slots__ = ("data", "total_bytes", "position", "digest", "excluded")
    DATA_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    total_bytes: int
    position: _session_pb2.Position
    digest: str
    excluded: int
    def __init__(self, data: _Optional[bytes] = ..., total_bytes: _Optional[int] = ..., position: _Optional[_Union[_session_pb2.Position, _Mapping]] = ..., digest: _Optional[str] = ..., excluded: _Optional[int] = ...) -> None: ...

class ImportRequest(_message.Message):
    __slots__ = ("session", "data", "id", "changes", "settings", "buffers")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    session: str
    data: bytes
    id: _session_pb2.RequestId
    changes: Changes
    settings: _session_pb2.Settings
    buffers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, session: _Optional[str] = ..., data: _Optional[bytes] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., changes: _Optional[_Union[Changes, _Mapping]] = ..., settings: _Optional[_Union[_session_pb2.Settings, _Mapping]] = ..., buffers: _Optional[_Iterable[str]] = ...) -> None: ...

class ImportResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: _session_pb2.Session
    def __init__(self, session: _Optional[_Union[_session_pb2.Session, _Mapping]] = ...) -> None: ...

class BackupRequest(_message.Message):
    __slots__ = ("session", "inventory")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    session: str
    inventory: bytes
    def __init__(self, session: _Optional[str] = ..., inventory: _Optional[bytes] = ...) -> None: ...

class BackupResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class RestoreRequest(_message.Message):
    __slots__ = ("session", "data", "id")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    session: str
    data: bytes
    id: _session_pb2.RequestId
    def __init__(self, session: _Optional[str] = ..., data: _Optional[bytes] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ...) -> None: ...

class RestoreResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: _session_pb2.Session
    def __init__(self, session: _Optional[_Union[_session_pb2.Session, _Mapping]] = ...) -> None: ...

class ListStepsRequest(_message.Message):
    __slots__ = ("session", "after", "limit", "from_start")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    FROM_START_FIELD_NUMBER: _ClassVar[int]
    session: str
    after: int
    limit: int
    from_start: bool
    def __init__(self, session: _Optional[str] = ..., after: _Optional[int] = ..., limit: _Optional[int] = ..., from_start: bool = ...) -> None: ...

class ListStepsResponse(_message.Message):
    __slots__ = ("steps",)
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[_session_pb2.StepSummary]
    def __init__(self, steps: _Optional[_Iterable[_Union[_session_pb2.StepSummary, _Mapping]]] = ...) -> None: ...

class InspectStepRequest(_message.Message):
    __slots__ = ("session", "step", "tensor", "offset", "count")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    session: str
    step: int
    tensor: str
    offset: int
    count: int
    def __init__(self, session: _Optional[str] = ..., step: _Optional[int] = ..., tensor: _Optional[str] = ..., offset: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class InspectStepResponse(_message.Message):
    __slots__ = ("rule", "tensor", "offset", "hyperparameters", "momentum", "summary", "previous_parameters", "previous_velocity", "gradient", "carry", "velocity", "displacement", "parameters")
    RULE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_VELOCITY_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    CARRY_FIELD_NUMBER: _ClassVar[int]
    VELOCITY_FIELD_NUMBER: _ClassVar[int]
    DISPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    rule: str
    tensor: str
    offset: int
    hyperparameters: _state_pb2.Hyperparameters
    momentum: float
    summary: _session_pb2.StepSummary
    previous_parameters: _containers.RepeatedScalarFieldContainer[float]
    previous_velocity: _containers.RepeatedScalarFieldContainer[float]
    gradient: _containers.RepeatedScalarFieldContainer[float]
    carry: _containers.RepeatedScalarFieldContainer[float]
    velocity: _containers.RepeatedScalarFieldContainer[float]
    displacement: _containers.RepeatedScalarFieldContainer[float]
    parameters: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, rule: _Optional[str] = ..., tensor: _Optional[str] = ..., offset: _Optional[int] = ..., hyperparameters: _Optional[_Union[_state_pb2.Hyperparameters, _Mapping]] = ..., momentum: _Optional[float] = ..., summary: _Optional[_Union[_session_pb2.StepSummary, _Mapping]] = ..., previous_parameters: _Optional[_Iterable[float]] = ..., previous_velocity: _Optional[_Iterable[float]] = ..., gradient: _Optional[_Iterable[float]] = ..., carry: _Optional[_Iterable[float]] = ..., velocity: _Optional[_Iterable[float]] = ..., displacement: _Optional[_Iterable[float]] = ..., parameters: _Optional[_Iterable[float]] = ...) -> None: ...

class VerifySessionRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class VerifySessionResponse(_message.Message):
    __slots__ = ("problems", "last_good_step", "current", "snapshots", "records", "stored_bytes")
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    LAST_GOOD_STEP_FIELD_NUMBER: _ClassVar[int]
    CURRENT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.RepeatedScalarFieldContainer[str]
    last_good_step: int
    current: bool
    snapshots: int
    records: int
    stored_bytes: int
    def __init__(self, problems: _Optional[_Iterable[str]] = ..., last_good_step: _Optional[int] = ..., current: bool = ..., snapshots: _Optional[int] = ..., records: _Optional[int] = ..., stored_bytes: _Optional[int] = ...) -> None: ...

class RecoverSessionRequest(_message.Message):
    __slots__ = ("session", "step")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    session: str
    step: int
    def __init__(self, session: _Optional[str] = ..., step: _Optional[int] = ...) -> None: ...

class RecoverSessionResponse(_message.Message):
    __slots__ = ("session", "kept_in")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    KEPT_IN_FIELD_NUMBER: _ClassVar[int]
    session: _session_pb2.Session
    kept_in: str
    def __init__(self, session: _Optional[_Union[_session_pb2.Session, _Mapping]] = ..., kept_in: _Optional[str] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("session", "worker", "id", "expected")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    session: str
    worker: str
    id: _session_pb2.RequestId
    expected: _session_pb2.Rounds
    def __init__(self, session: _Optional[str] = ..., worker: _Optional[str] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., expected: _Optional[_Union[_session_pb2.Rounds, _Mapping]] = ...) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ("counted_step", "dropped", "extra", "position", "rounds", "fragments", "heartbeat_interval", "warnings")
    COUNTED_STEP_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    counted_step: int
    dropped: bool
    extra: bytes
    position: _session_pb2.Position
    rounds: _session_pb2.Rounds
    fragments: _containers.RepeatedCompositeFieldContainer[Fragment]
    heartbeat_interval: _duration_pb2.Duration
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, counted_step: _Optional[int] = ..., dropped: bool = ..., extra: _Optional[bytes] = ..., position: _Optional[_Union[_session_pb2.Position, _Mapping]] = ..., rounds: _Optional[_Union[_session_pb2.Rounds, _Mapping]] = ..., fragments: _Optional[_Iterable[_Union[Fragment, _Mapping]]] = ..., heartbeat_interval: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class Fragment(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tensors: _Optional[_Iterable[str]] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("session", "worker", "writer")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    session: str
    worker: str
    writer: str
    def __init__(self, session: _Optional[str] = ..., worker: _Optional[str] = ..., writer: _Optional[str] = ...) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ("interval",)
    INTERVAL_FIELD_NUMBER: _ClassVar[int]
    interval: _duration_pb2.Duration
    def __init__(self, interval: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ListWorkersRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class ListWorkersResponse(_message.Message):
    __slots__ = ("workers", "round", "rounds", "warnings")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[_session_pb2.Worker]
    round: _session_pb2.Round
    rounds: _session_pb2.Rounds
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, workers: _Optional[_Iterable[_Union[_session_pb2.Worker, _Mapping]]] = ..., round: _Optional[_Union[_session_pb2.Round, _Mapping]] = ..., rounds: _Optional[_Union[_session_pb2.Rounds, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ("session", "worker", "id", "force")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    session: str
    worker: str
    id: _session_pb2.RequestId
    force: bool
    def __init__(self, session: _Optional[str] = ..., worker: _Optional[str] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., force: bool = ...) -> None: ...

class LeaveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
