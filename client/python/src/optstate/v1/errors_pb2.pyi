from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REASON_UNSPECIFIED: _ClassVar[Reason]
    REASON_INVALID: _ClassVar[Reason]
    REASON_NOT_FINITE: _ClassVar[Reason]
    REASON_LIMIT: _ClassVar[Reason]
    REASON_SESSION_NOT_FOUND: _ClassVar[Reason]
    REASON_SESSION_EXISTS: _ClassVar[Reason]
    REASON_RESUME_MISMATCH: _ClassVar[Reason]
    REASON_STALE_STEP: _ClassVar[Reason]
    REASON_TIMELINE_CHANGED: _ClassVar[Reason]
    REASON_REQUEST_REUSED: _ClassVar[Reason]
    REASON_DISPLACED: _ClassVar[Reason]
    REASON_ROUND_DISCARDED: _ClassVar[Reason]
    REASON_CHECKPOINT_NOT_FOUND: _ClassVar[Reason]
    REASON_CHECKPOINT_EXISTS: _ClassVar[Reason]
    REASON_STEP_NOT_KEPT: _ClassVar[Reason]
    REASON_DAMAGED: _ClassVar[Reason]
    REASON_DISK_FULL: _ClassVar[Reason]
    REASON_INTERRUPTED: _ClassVar[Reason]
    REASON_OUTCOME_UNKNOWN: _ClassVar[Reason]
    REASON_INTERNAL: _ClassVar[Reason]
    REASON_UNAUTHENTICATED: _ClassVar[Reason]
    REASON_FORBIDDEN: _ClassVar[Reason]
    REASON_REVOKED: _ClassVar[Reason]
    REASON_BUSY: _ClassVar[Reason]
    REASON_NOT_OWNER: _ClassVar[Reason]
    REASON_BELOW_QUORUM: _ClassVar[Reason]
REASON_UNSPECIFIED: Reason
REASON_INVALID: Reason
REASON_NOT_FINITE: Reason
REASON_LIMIT: Reason
REASON_SESSION_NOT_FOUND: Reason
REASON_SESSION_EXISTS: Reason
REASON_RESUME_MISMATCH: Reason
REASON_STALE_STEP: Reason
REASON_TIMELINE_CHANGED: Reason
REASON_REQUEST_REUSED: Reason
REASON_DISPLACED: Reason
REASON_ROUND_DISCARDED: Reason
REASON_CHECKPOINT_NOT_FOUND: Reason
REASON_CHECKPOINT_EXISTS: Reason
REASON_STEP_NOT_KEPT: Reason
REASON_DAMAGED: Reason
REASON_DISK_FULL: Reason
REASON_INTERRUPTED: Reason
REASON_OUTCOME_UNKNOWN: Reason
REASON_INTERNAL: Reason
REASON_UNAUTHENTICATED: Reason
REASON_FORBIDDEN: Reason
REASON_REVOKED: Reason
REASON_BUSY: Reason
REASON_NOT_OWNER: Reason
REASON_BELOW_QUORUM: Reason
