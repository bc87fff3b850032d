"""Creating a DiLoCo session, or agreeing with the one that is there.

The server compares the rule, the tensors and the round settings. What it knows nothing of, such as `every`, are the
terms: the creator leaves them in the session's harness state, and so they travel with forks and exports.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from optstate import _extra
from optstate._client import Client
from optstate._connection import Writer
from optstate._diloco.model import Declaration
from optstate._diloco.plan import Plan
from optstate._history import History
from optstate._options import take_settings_and_wire
from optstate._state import State
from optstate._worker import Membership, Worker
from optstate.errors import InvalidArgument, ResumeMismatch, after_change
from optstate.v1 import session_pb2

_TERMS = "diloco"
_OUTLIER = 100
_NAMES_SHOWN = 5


def join(client: Any, name: str, worker: Any, model: Declaration, plan: Plan, options: Mapping[str, Any]) -> Worker:
    """A worker that is refused displaces nobody."""
    if not isinstance(client, Client):
        raise InvalidArgument(f"client is {client!r}; give the result of optstate.connect")
    if not isinstance(worker, str | Integral) or worker == "":
        raise InvalidArgument(f"worker is {worker!r}; give a name or a number")
    options = dict(options)
    resume, override, wire = options.pop("resume"), options.pop("override", False), options.pop("wire", None)
    settings, expected = _take_settings(options, wire, plan)
    membership = Membership(str(worker), options.pop("wait_for", None), True, expected, override)
    terms, writer = _terms(model, plan), Writer()
    state = replace(_take_state(options, model), extra=_write_terms(terms, options.pop("extra", None)))
    state.groups = [options]
    resumed = client._create(name, state, settings, writer, resume=resume, override=override)
    if resumed:
        _agree(client, name, terms, override)
        session = client._open(name, writer, wire, membership, resumed=True)
    else:
        with after_change(f"session {name!r} was made"):
            session = client._open(name, writer, wire, membership, resumed=False)
    assert isinstance(session, Worker)
    return session


def _take_settings(options: dict[str, Any], wire: Any, plan: Plan) -> tuple[session_pb2.Settings, session_pb2.Rounds]:
    """Returns the settings of a new session, and those that an existing one must have."""
    if options.get("workers") is None and options.get("quorum") is None:
        raise InvalidArgument("give workers, the number that make a round, or only a quorum if they come and go")
    settings = take_settings_and_wire(options, wire) or session_pb2.Settings()
    expected = session_pb2.Rounds()
    expected.CopyFrom(settings.rounds)
    if plan.fragments > 1:
        settings.rounds.fragments = expected.fragments = plan.fragments
    if not expected.HasField("outlier"):
        settings.rounds.outlier = _OUTLIER
    return settings, expected


def _take_state(options: dict[str, Any], model: Declaration) -> State:
    """Leaves the hyperparameters in the options, with the paper's as their defaults."""
    rule = options.pop("rule", "sgd")
    group, *others = options.pop("groups", None) or [{}]
    if others:
        raise InvalidArgument("DiLoCo's outer optimizer has one group; give its hyperparameters as keywords")
    options.update(group)
    if rule == "sgd":
        options.update({"lr": 0.7, "momentum": 0.9, "nesterov": bool(options.get("momentum", True))} | options)
    return State(model.parameters, model.buffers, rule, velocity=dict(options.pop("velocity", None) or {}))


def _terms(model: Declaration, plan: Plan) -> dict[str, Any]:
    pace = f"every={plan.every}" if plan.every else plan.seconds and f"seconds={plan.seconds!r}"
    streaming = {"fragments": plan.fragments, "overlap": plan.overlap, "mix": plan.mix}
    return {"pace": pace, "streaming": streaming, "frozen": model.frozen, "paused": model.paused}


def _write_terms(terms: Mapping[str, Any], extra: Any) -> dict[str, Any]:
    # Compressed, since a large frozen model has very many names.
    return {_TERMS: zlib.compress(_extra.encode(terms)), "extra": extra}


def _agree(client: Client, name: str, own: Mapping[str, Any], override: bool) -> None:
    head = History(client._connection, name, Writer())._download(omit_values=True, omit_worker_extra=True).head
    stored = _extra.decode(head.extra)
    if not (isinstance(stored, dict) and _TERMS in stored):  # Release 0.1.0 or another client made the session.
        return
    terms = _extra.decode(zlib.decompress(stored[_TERMS]))
    differences = list(_differences(own, terms))
    if differences and not override:
        raise ResumeMismatch(
            f"this worker differs from session {name!r}: {'; '.join(differences)}. "
            "Make it like the others, or pass override=True to change the session"
        )
    if differences:
        with client.open(name) as session:
            session.amend(extra=_write_terms(own, stored["extra"]))


def _differences(own: Mapping[str, Any], sessions: Mapping[str, Any]) -> Iterator[str]:
    if own["pace"] and sessions["pace"] and own["pace"] != sessions["pace"]:  # With none, the script ends the rounds.
        yield f"it has {own['pace']}, not {sessions['pace']}"
    for key, value in own["streaming"].items():
        if value != sessions["streaming"][key]:
            yield f"it has {key}={value}, not {sessions['streaming'][key]}"
    frozen, theirs = own["frozen"], sessions["frozen"]
    yield from _naming(
        "it has other values in the frozen", {n for n in frozen if theirs.get(n, frozen[n]) != frozen[n]}
    )
    yield from _naming("only it has the frozen", frozen.keys() - theirs.keys())
    yield from _naming("it lacks the frozen", theirs.keys() - frozen.keys())
    if own["paused"] is not None and sessions["paused"] is not None:
        yield from _naming("only it has frozen", {*own["paused"]} - {*sessions["paused"]})
        yield from _naming("it has not frozen", {*sessions["paused"]} - {*own["paused"]})


def _naming(words: str, names: set[str]) -> Iterator[str]:
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        yield f"{words} {', '.join(map(repr, sorted(names)[:_NAMES_SHOWN]))}{more}"
