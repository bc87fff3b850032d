from optstate.v1 import session_pb2 as _session_pb2
from optstate.v1 import state_pb2 as _state_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SaveRequest(_message.Message):
    __slots__ = ("share", "header", "tensors", "ask", "data", "metrics", "commit")
    SHARE_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ASK_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    share: bool
    header: SaveHeader
    tensors: _containers.RepeatedCompositeFieldContainer[SavedTensor]
    ask: bool
    data: bytes
    metrics: _containers.RepeatedCompositeFieldContainer[MetricSeries]
    commit: SaveCommit
    def __init__(self, share: bool = ..., header: _Optional[_Union[SaveHeader, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[SavedTensor, _Mapping]]] = ..., ask: bool = ..., data: _Optional[bytes] = ..., metrics: _Optional[_Iterable[_Union[MetricSeries, _Mapping]]] = ..., commit: _Optional[_Union[SaveCommit, _Mapping]] = ...) -> None: ...

class SaveHeader(_message.Message):
    __slots__ = ("session", "after", "step", "id", "shared", "previous", "ticket", "contribute")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    session: str
    after: _session_pb2.Position
    step: int
    id: _session_pb2.RequestId
    shared: bool
    previous: str
    ticket: str
    contribute: bool
    def __init__(self, session: _Optional[str] = ..., after: _Optional[_Union[_session_pb2.Position, _Mapping]] = ..., step: _Optional[int] = ..., id: _Optional[_Union[_session_pb2.RequestId, _Mapping]] = ..., shared: bool = ..., previous: _Optional[str] = ..., ticket: _Optional[str] = ..., contribute: bool = ...) -> None: ...

class SavedTensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "shard", "offset", "unchanged", "checksums")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    UNCHANGED_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: _state_pb2.DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    shard: Box
    offset: int
    unchanged: bool
    checksums: bytes
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[_state_pb2.DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., shard: _Optional[_Union[Box, _Mapping]] = ..., offset: _Optional[int] = ..., unchanged: bool = ..., checksums: _Optional[bytes] = ...) -> None: ...

class Box(_message.Message):
    __slots__ = ("offsets", "sizes")
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, offsets: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class MetricSeries(_message.Message):
    __slots__ = ("name", "steps", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    steps: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., steps: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class SaveCommit(_message.Message):
    __slots__ = ("extra", "contributions", "checkpoints")
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    extra: bytes
    contributions: _containers.RepeatedScalarFieldContainer[str]
    checkpoints: _containers.RepeatedCompositeFieldContainer[NewCheckpoint]
    def __init__(self, extra: _Optional[bytes] = ..., contributions: _Optional[_Iterable[str]] = ..., checkpoints: _Optional[_Iterable[_Union[NewCheckpoint, _Mapping]]] = ...) -> None: ...

class NewCheckpoint(_message.Message):
    __slots__ = ("name", "replace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    replace: bool
    def __init__(self, name: _Optional[str] = ..., replace: bool = ...) -> None: ...

class SaveResponse(_message.Message):
    __slots__ = ("socket", "wanted", "saved", "contribution")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    socket: MemorySocket
    wanted: Wanted
    saved: Saved
    contribution: str
    def __init__(self, socket: _Optional[_Union[MemorySocket, _Mapping]] = ..., wanted: _Optional[_Union[Wanted, _Mapping]] = ..., saved: _Optional[_Union[Saved, _Mapping]] = ..., contribution: _Optional[str] = ...) -> None: ...

class MemorySocket(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class Wanted(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tensors: _Optional[_Iterable[int]] = ...) -> None: ...

class Saved(_message.Message):
    __slots__ = ("position", "repeated", "content", "written_bytes")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    position: _session_pb2.Position
    repeated: bool
    content: str
    written_bytes: int
    def __init__(self, position: _Optional[_Union[_session_pb2.Position, _Mapping]] = ..., repeated: bool = ..., content: _Optional[str] = ..., written_bytes: _Optional[int] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("session", "at", "ticket", "share", "reads", "shared")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    session: str
    at: _session_pb2.Point
    ticket: str
    share: bool
    reads: _containers.RepeatedCompositeFieldContainer[Read]
    shared: bool
    def __init__(self, session: _Optional[str] = ..., at: _Optional[_Union[_session_pb2.Point, _Mapping]] = ..., ticket: _Optional[str] = ..., share: bool = ..., reads: _Optional[_Iterable[_Union[Read, _Mapping]]] = ..., shared: bool = ...) -> None: ...

class Read(_message.Message):
    __slots__ = ("tensor", "box", "offset")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    tensor: str
    box: Box
    offset: int
    def __init__(self, tensor: _Optional[str] = ..., box: _Optional[_Union[Box, _Mapping]] = ..., offset: _Optional[int] = ...) -> None: ...

class LoadResponse(_message.Message):
    __slots__ = ("state", "position", "content", "socket", "data", "done")
    STATE_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    state: _state_pb2.State
    position: _session_pb2.Position
    content: str
    socket: MemorySocket
    data: bytes
    done: int
    def __init__(self, state: _Optional[_Union[_state_pb2.State, _Mapping]] = ..., position: _Optional[_Union[_session_pb2.Position, _Mapping]] = ..., content: _Optional[str] = ..., socket: _Optional[_Union[MemorySocket, _Mapping]] = ..., data: _Optional[bytes] = ..., done: _Optional[int] = ...) -> None: ...

class GetTicketRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class GetTicketResponse(_message.Message):
    __slots__ = ("ticket", "position")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    position: _session_pb2.Position
    def __init__(self, ticket: _Optional[str] = ..., position: _Optional[_Union[_session_pb2.Position, _Mapping]] = ...) -> None: ...
