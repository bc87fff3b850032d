"""Client for optstate, a server that keeps a training run's parameters and optimizer state through any crash.

Start with `connect` or `local`. PyTorch optimizers are in `optstate.torch`, and JAX's helper in `optstate.jax`.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from optstate.errors import (
    BelowQuorum,
    CheckpointExists,
    CheckpointNotFound,
    Damaged,
    DiskFull,
    Displaced,
    Error,
    Forbidden,
    InvalidArgument,
    LimitExceeded,
    NotFinite,
    OutcomeUnknown,
    RequestReused,
    ResumeMismatch,
    RoundDiscarded,
    SessionExists,
    SessionNotFound,
    StaleStep,
    StepNotKept,
    TimelineChanged,
    Unauthenticated,
    Unavailable,
    Unsupported,
)

# Otherwise gRPC prints a harmless notice each time that a DataLoader forks a worker.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

if TYPE_CHECKING:
    from optstate._client import Client, connect, local
    from optstate._records import Checkpoint, SessionInfo, StepDetail, StepResult, StepSummary, Takeover, Verdict
    from optstate._round_records import Contribution, Round, WorkerInfo
    from optstate._session import Session
    from optstate._state import State
else:

    def __getattr__(name: str) -> object:
        # NumPy and gRPC load on first use, so that the `optstate` command starts at once.
        if name in __all__:
            for module in ("_records", "_round_records", "_state", "_session", "_client"):
                if found := getattr(import_module(f"optstate.{module}"), name, None):
                    globals()[name] = found
                    return found
        raise AttributeError(f"module 'optstate' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BelowQuorum",
    "Checkpoint",
    "CheckpointExists",
    "CheckpointNotFound",
    "Client",
    "Contribution",
    "Damaged",
    "DiskFull",
    "Displaced",
    "Error",
    "Forbidden",
    "InvalidArgument",
    "LimitExceeded",
    "NotFinite",
    "OutcomeUnknown",
    "RequestReused",
    "ResumeMismatch",
    "Round",
    "RoundDiscarded",
    "Session",
    "SessionExists",
    "SessionInfo",
    "SessionNotFound",
    "StaleStep",
    "State",
    "StepDetail",
    "StepNotKept",
    "StepResult",
    "StepSummary",
    "Takeover",
    "TimelineChanged",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
    "Verdict",
    "WorkerInfo",
    "connect",
    "local",
]
