from optstate.v1 import session_pb2 as _session_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetCurveRequest(_message.Message):
    __slots__ = ("session", "first", "last", "buckets", "metrics")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    session: str
    first: int
    last: int
    buckets: int
    metrics: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, session: _Optional[str] = ..., first: _Optional[int] = ..., last: _Optional[int] = ..., buckets: _Optional[int] = ..., metrics: _Optional[_Iterable[str]] = ...) -> None: ...

class GetCurveResponse(_message.Message):
    __slots__ = ("curves", "bucket_steps", "position", "more_metrics")
    CURVES_FIELD_NUMBER: _ClassVar[int]
    BUCKET_STEPS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    MORE_METRICS_FIELD_NUMBER: _ClassVar[int]
    curves: _containers.RepeatedCompositeFieldContainer[Curve]
    bucket_steps: int
    position: _session_pb2.Position
    more_metrics: bool
    def __init__(self, curves: _Optional[_Iterable[_Union[Curve, _Mapping]]] = ..., bucket_steps: _Optional[int] = ..., position: _Optional[_Union[_session_pb2.Position, _Mapping]] = ..., more_metrics: bool = ...) -> None: ...

class Curve(_message.Message):
    __slots__ = ("name", "metric", "first_steps", "last_steps", "min", "max", "mean", "last", "not_finite")
    NAME_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEPS_FIELD_NUMBER: _ClassVar[int]
    LAST_STEPS_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    NOT_FINITE_FIELD_NUMBER: _ClassVar[int]
    name: str
    metric: bool
    first_steps: _containers.RepeatedScalarFieldContainer[int]
    last_steps: _containers.RepeatedScalarFieldContainer[int]
    min: _containers.RepeatedScalarFieldContainer[float]
    max: _containers.RepeatedScalarFieldContainer[float]
    mean: _containers.RepeatedScalarFieldContainer[float]
    last: _containers.RepeatedScalarFieldContainer[float]
    not_finite: _containers.RepeatedCompositeFieldContainer[NotFinite]
    def __init__(self, name: _Optional[str] = ..., metric: bool = ..., first_steps: _Optional[_Iterable[int]] = ..., last_steps: _Optional[_Iterable[int]] = ..., min: _Optional[_Iterable[float]] = ..., max: _Optional[_Iterable[float]] = ..., mean: _Optional[_Iterable[float]] = ..., last: _Optional[_Iterable[float]] = ..., not_finite: _Optional[_Iterable[_Union[NotFinite, _Mapping]]] = ...) -> None: ...

class NotFinite(_message.Message):
    __slots__ = ("first_step", "count")
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    first_step: int
    count: int
    def __init__(self, first_step: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...
