"""The errors of the client. One that is not an OutcomeUnknown means that the call changed nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any


class Error(Exception):
    """The base of every error of this package."""

    reason = ""
    """The server's stable name for the error, such as "STALE_STEP"."""

    def __init__(self, message: str, metadata: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.metadata = dict(metadata or {})


class InvalidArgument(Error, ValueError):
    """A field, tensor or value is wrong. The message names it."""

    reason = "INVALID"


class NotFinite(InvalidArgument):
    """An input or a result is NaN or infinite. Metadata: tensor, index."""

    reason = "NOT_FINITE"


class Unsupported(InvalidArgument):
    """A feature of the harness that cannot work through a server, such as sparse gradients."""


class LimitExceeded(Error):
    """A size or count is past one of the server's limits."""

    reason = "LIMIT"


class SessionNotFound(Error):
    """There is no such session."""

    reason = "SESSION_NOT_FOUND"


class SessionExists(Error):
    """A session of that name exists, and `resume` was not given."""

    reason = "SESSION_EXISTS"


class ResumeMismatch(Error):
    """What is being resumed has another rule, other tensors or other hyperparameters."""

    reason = "RESUME_MISMATCH"


class StaleStep(Error):
    """The session has moved on since the gradient's parameters were read. Metadata: step, timeline."""

    reason = "STALE_STEP"


class TimelineChanged(Error):
    """The session was rewound or replaced, or lost steps. Metadata: step, timeline, cause."""

    reason = "TIMELINE_CHANGED"


class RequestReused(Error):
    """A request id was used for other content."""

    reason = "REQUEST_REUSED"


class Displaced(Error):
    """Another writer took over the session or the worker's name."""

    reason = "DISPLACED"


class RoundDiscarded(Error):
    """The round's result was not finite, and all its contributions were discarded."""

    reason = "ROUND_DISCARDED"


class BelowQuorum(Error):
    """A round lacked its quorum for `wait_for`, and gave a contribution back.

    Metadata: contributed, quorum, missing.
    """

    reason = "BELOW_QUORUM"


class CheckpointNotFound(Error):
    """There is no such checkpoint."""

    reason = "CHECKPOINT_NOT_FOUND"


class CheckpointExists(Error):
    """A checkpoint of that name exists."""

    reason = "CHECKPOINT_EXISTS"


class StepNotKept(Error):
    """The step was pruned or has not been reached. Metadata: nearest."""

    reason = "STEP_NOT_KEPT"


class Damaged(Error):
    """Stored data is damaged. The message names the file."""

    reason = "DAMAGED"


class DiskFull(Error):
    """The server's disk is full. Reads and deletes still work."""

    reason = "DISK_FULL"


class Unauthenticated(Error):
    """The token is missing, not valid or revoked."""

    reason = "UNAUTHENTICATED"


class Forbidden(Error):
    """The token's role does not allow the call, or its prefix does not cover the session."""

    reason = "FORBIDDEN"


class Unavailable(Error):
    """The server could not be reached or started in time, or stayed too busy."""

    reason = "INTERRUPTED"


class OutcomeUnknown(Error):
    """The request may have been applied. Repeating a step is safe, and so is reading the session.

    If a later try was refused, the error is also of that refusal's class, and has its `reason`.
    """

    reason = "OUTCOME_UNKNOWN"


class _RefusedInDoubt(OutcomeUnknown):
    """The base of the classes that join a refusal with OutcomeUnknown."""

    def __reduce__(self) -> tuple[Any, ...]:  # Ranks pass errors on, and pickle cannot find these classes by name.
        return _rebuild, (type(self).__bases__[0], *self.args), vars(self)


@cache
def _in_doubt_kind(refusal: type) -> type[Error]:
    return type(f"{refusal.__name__}OutcomeUnknown", (refusal, _RefusedInDoubt), {"__module__": __name__})


def _rebuild(refusal: type, message: str) -> Error:
    return _in_doubt_kind(refusal)(message)


def in_doubt(error: Error, remark: str = "the request may have been applied") -> Error:
    """Returns an error that has the same cause, but does not say that nothing changed."""
    message = f"{error}; {remark}"
    if isinstance(error, OutcomeUnknown):
        return error
    if type(error) in (Error, Unavailable):
        return OutcomeUnknown(message, error.metadata)
    refusal: type = type(error)
    joined = _in_doubt_kind(refusal)(message, error.metadata)
    joined.reason = error.reason
    return joined


@contextmanager
def after_change(change: str) -> Iterator[None]:
    """Surrounds what follows a change that was made, such as the download of its result."""
    try:
        yield
    except Error as error:
        raise in_doubt(error, f"this came after {change}") from error


def from_reason(reason: str, message: str, metadata: Mapping[str, str]) -> Error:
    """Returns the error that stands for one of the server's reasons."""
    kinds = (kind for kind in globals().values() if isinstance(kind, type) and issubclass(kind, Error))
    default = {"INTERNAL": OutcomeUnknown, "REVOKED": Unauthenticated, "BUSY": Unavailable}.get(reason, Error)
    error = next((kind for kind in kinds if kind.reason == reason), default)(message, metadata)
    error.reason = reason
    return error


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Turns the complaints of NumPy, protobuf and the file system about an argument into InvalidArgument."""
    try:
        yield
    except Error:
        raise
    except (TypeError, ValueError, OverflowError, OSError) as error:
        raise InvalidArgument(f"{subject}: {error}") from error
