from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Slot(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SLOT_UNSPECIFIED: _ClassVar[Slot]
    SLOT_PARAMETERS: _ClassVar[Slot]
    SLOT_VELOCITY: _ClassVar[Slot]
    SLOT_SECOND_MOMENT: _ClassVar[Slot]
    SLOT_MAX_SECOND_MOMENT: _ClassVar[Slot]
    SLOT_GRADIENT: _ClassVar[Slot]
    SLOT_PROBE: _ClassVar[Slot]
    SLOT_MEAN_GRADIENT: _ClassVar[Slot]
    SLOT_HELD: _ClassVar[Slot]

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    D_TYPE_UNSPECIFIED: _ClassVar[DType]
    D_TYPE_FLOAT32: _ClassVar[DType]
    D_TYPE_FLOAT64: _ClassVar[DType]
    D_TYPE_FLOAT16: _ClassVar[DType]
    D_TYPE_BFLOAT16: _ClassVar[DType]
    D_TYPE_INT8: _ClassVar[DType]
    D_TYPE_INT16: _ClassVar[DType]
    D_TYPE_INT32: _ClassVar[DType]
    D_TYPE_INT64: _ClassVar[DType]
    D_TYPE_UINT8: _ClassVar[DType]
    D_TYPE_UINT16: _ClassVar[DType]
    D_TYPE_UINT32: _ClassVar[DType]
    D_TYPE_UINT64: _ClassVar[DType]
    D_TYPE_BOOL: _ClassVar[DType]
    D_TYPE_FLOAT8_E4M3FN: _ClassVar[DType]
    D_TYPE_FLOAT8_E4M3FNUZ: _ClassVar[DType]
    D_TYPE_FLOAT8_E5M2: _ClassVar[DType]
    D_TYPE_FLOAT8_E5M2FNUZ: _ClassVar[DType]
    D_TYPE_FLOAT8_E8M0FNU: _ClassVar[DType]
    D_TYPE_COMPLEX64: _ClassVar[DType]
    D_TYPE_FLOAT4_E2M1FN: _ClassVar[DType]
    D_TYPE_FLOAT6_E2M3FN: _ClassVar[DType]
    D_TYPE_FLOAT6_E3M2FN: _ClassVar[DType]
    D_TYPE_BLOCK_INT8: _ClassVar[DType]
    D_TYPE_BLOCK_INT4: _ClassVar[DType]
SLOT_UNSPECIFIED: Slot
SLOT_PARAMETERS: Slot
SLOT_VELOCITY: Slot
SLOT_SECOND_MOMENT: Slot
SLOT_MAX_SECOND_MOMENT: Slot
SLOT_GRADIENT: Slot
SLOT_PROBE: Slot
SLOT_MEAN_GRADIENT: Slot
SLOT_HELD: Slot
D_TYPE_UNSPECIFIED: DType
D_TYPE_FLOAT32: DType
D_TYPE_FLOAT64: DType
D_TYPE_FLOAT16: DType
D_TYPE_BFLOAT16: DType
D_TYPE_INT8: DType
D_TYPE_INT16: DType
D_TYPE_INT32: DType
D_TYPE_INT64: DType
D_TYPE_UINT8: DType
D_TYPE_UINT16: DType
D_TYPE_UINT32: DType
D_TYPE_UINT64: DType
D_TYPE_BOOL: DType
D_TYPE_FLOAT8_E4M3FN: DType
D_TYPE_FLOAT8_E4M3FNUZ: DType
D_TYPE_FLOAT8_E5M2: DType
D_TYPE_FLOAT8_E5M2FNUZ: DType
D_TYPE_FLOAT8_E8M0FNU: DType
D_TYPE_COMPLEX64: DType
D_TYPE_FLOAT4_E2M1FN: DType
D_TYPE_FLOAT6_E2M3FN: DType
D_TYPE_FLOAT6_E3M2FN: DType
D_TYPE_BLOCK_INT8: DType
D_TYPE_BLOCK_INT4: DType

class State(_message.Message):
    __slots__ = ("rule", "step", "groups", "tensors", "chunks", "extra", "worker_extra")
    class WorkerExtraEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    RULE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    WORKER_EXTRA_FIELD_NUMBER: _ClassVar[int]
    rule: str
    step: int
    groups: _containers.RepeatedCompositeFieldContainer[Hyperparameters]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    chunks: _containers.RepeatedCompositeFieldContainer[Chunk]
    extra: bytes
    worker_extra: _containers.ScalarMap[str, bytes]
    def __init__(self, rule: _Optional[str] = ..., step: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[Hyperparameters, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., chunks: _Optional[_Iterable[_Union[Chunk, _Mapping]]] = ..., extra: _Optional[bytes] = ..., worker_extra: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "group", "buffer", "updates", "probe_momentum")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    PROBE_MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    group: int
    buffer: bool
    updates: int
    probe_momentum: float
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., group: _Optional[int] = ..., buffer: bool = ..., updates: _Optional[int] = ..., probe_momentum: _Optional[float] = ...) -> None: ...

class Hyperparameters(_message.Message):
    __slots__ = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize", "beta1", "beta2", "eps", "amsgrad", "bias_correction", "lr_decay", "initial_accumulator", "centered")
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    DAMPENING_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    BIAS_CORRECTION_FIELD_NUMBER: _ClassVar[int]
    LR_DECAY_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_FIELD_NUMBER: _ClassVar[int]
    CENTERED_FIELD_NUMBER: _ClassVar[int]
    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    maximize: bool
    beta1: float
    beta2: float
    eps: float
    amsgrad: bool
    bias_correction: bool
    lr_decay: float
    initial_accumulator: float
    centered: bool
    def __init__(self, lr: _Optional[float] = ..., momentum: _Optional[float] = ..., dampening: _Optional[float] = ..., weight_decay: _Optional[float] = ..., nesterov: bool = ..., maximize: bool = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., amsgrad: bool = ..., bias_correction: bool = ..., lr_decay: _Optional[float] = ..., initial_accumulator: _Optional[float] = ..., centered: bool = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("tensor", "slot", "offset", "data", "values", "encoding", "shared")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    tensor: str
    slot: Slot
    offset: int
    data: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    encoding: DType
    shared: Extent
    def __init__(self, tensor: _Optional[str] = ..., slot: _Optional[_Union[Slot, str]] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ..., encoding: _Optional[_Union[DType, str]] = ..., shared: _Optional[_Union[Extent, _Mapping]] = ...) -> None: ...

class Extent(_message.Message):
    __slots__ = ("offset", "length")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    offset: int
    length: int
    def __init__(self, offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Format(_message.Message):
    __slots__ = ("values", "encoding", "chunk_bytes")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    CHUNK_BYTES_FIELD_NUMBER: _ClassVar[int]
    values: bool
    encoding: DType
    chunk_bytes: int
    def __init__(self, values: bool = ..., encoding: _Optional[_Union[DType, str]] = ..., chunk_bytes: _Optional[int] = ...) -> None: ...
