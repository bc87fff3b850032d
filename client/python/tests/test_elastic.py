"""Workers that come, go, lag and lie, seen through the NumPy client."""

import logging
import math
import signal
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from servers import Relay, wait_until
from test_blocks import by_definition
from test_workers import workers

import optstate

IDLE_WORKER = """
import sys, optstate
s = optstate.connect(sys.argv[1]).open(sys.argv[2], worker="b")
print(flush=True)
for line in sys.stdin:
    print(s.step({"w": float(line)}).outcome, flush=True)
"""


def together(background, *turns):
    """Sends (worker, value) or (worker, value, options) at once, and returns the results."""
    pending = [background(turn[0].step, {"w": turn[1]}, **dict(*turn[2:])) for turn in turns]
    return [future.result() for future in pending]


def state_of(session, worker):
    return {info.name: info for info in session.workers()}[worker]


def test_a_worker_that_computes_is_waited_for_and_a_frozen_one_is_not(client, name, background):
    a = client.create(name, {"w": 0.0}, rule="sgd", lr=1, quorum=1, worker_timeout=1.5, worker="a")
    command = [sys.executable, "-c", IDLE_WORKER, client.address, name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as b:

        def contribute(value):
            print(value, file=b.stdin)
            return b.stdout.readline().strip()

        b.stdout.readline()
        began, pending = datetime.now(UTC), background(a.step, {"w": 1})
        wait_until(lambda: (state_of(a, "b").heard - began).total_seconds() > 1.5)
        assert (contribute(3), pending.result().summary.contributors) == ("counted", {"a": 1, "b": 1})

        b.send_signal(signal.SIGSTOP)
        try:
            assert a.step({"w": 1}).summary.contributors == {"a": 1}
            assert state_of(a, "b").state == "silent"
        finally:
            b.send_signal(signal.SIGCONT)
        wait_until(lambda: state_of(a, "b").state == "working")
        assert contribute(100) == "late"
        pending = background(a.step, {"w": 1})
        assert (contribute(1), pending.result().step, a.parameters["w"]) == ("counted", 3, -4)


def test_a_worker_that_the_program_drops_falls_silent(client, name):
    a = client.create(name, {"w": 0.0}, rule="sgd", lr=1, quorum=1, worker_timeout=0.3, worker="a")
    client.open(name, worker="b")
    assert a.step({"w": 1}).summary.contributors == {"a": 1}


def test_a_wait_for_a_worker_that_left_says_so_and_can_be_bounded(client, name, caplog, background):
    a, b = workers(client, name, "ab")
    b.close()
    with pytest.raises(optstate.BelowQuorum, match="b") as raised:
        a.step({"w": 100}, wait_for=0.2)
    assert (raised.value.metadata["quorum"], a.step_count, a.info().round.contributed) == ("2", 0, [])
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "left" in warning and "--quorum 1" in warning

    seen = []
    pending = background(a.step, {"w": 1}, on_wait=seen.append, wait_for=math.inf)
    wait_until(lambda: seen)
    assert [(worker.name, worker.state) for worker in seen[0].absent] == [("b", "left")]
    assert seen[0].absent[0].since <= seen[0].opened
    client.open(name).configure(quorum=1)
    assert [(c.worker, c.outcome) for c in pending.result().summary.contributions if c.outcome == "counted"] == [
        ("a", "counted")
    ]
    assert a.parameters["w"] == -1


def test_a_round_with_its_quorum_closes_without_a_live_worker_that_never_comes(client, name):
    client.create(name, {"w": 0.0}, rule="sgd", lr=1, quorum=1)
    a, stuck = client.open(name, worker="a", wait_for=0.1), client.open(name, worker="stuck")
    assert (a.step({"w": 1}).step, state_of(stuck, "stuck").state) == (1, "working")


def test_closing_a_worker_ends_its_wait(client, name, background):
    a, b = workers(client, name, "ab")
    pending = background(a.step, {"w": 1})
    wait_until(lambda: b.info().round.contributed)
    a.close()
    with pytest.raises(optstate.OutcomeUnknown):
        pending.result()
    assert (a.step_count, b.info().round.contributed, state_of(b, "a").state) == (0, [], "left")


def test_each_contribution_has_a_record(client, name, background):
    a, b = workers(client, name, "ab", max_weight=5)
    options = {"weight": 9, "inner_steps": 40, "metrics": {"loss": 2}}
    together(background, (a, -3, options), (b, 4, {"metrics": {"loss": 8}}))
    with pytest.raises(optstate.NotFinite):
        b.step({"w": math.nan})
    together(background, (a, 1), (b, 1))
    first, second = (step.contributions for step in a.history())
    assert [(c.worker, c.weight, c.inner_steps, c.norm, c.metrics) for c in first] == [
        ("a", 5, 40, pytest.approx(3), {"loss": 2}),
        ("b", 1, 0, pytest.approx(4), {"loss": 8}),
    ]
    assert [(c.worker, c.outcome) for c in second] == [("a", "counted"), ("b", "counted"), ("b", "refused")]
    assert [(w.name, w.counted, w.left_out, w.inner_steps) for w in a.workers()] == [("a", 2, 0, 40), ("b", 2, 1, 0)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"aggregate": "median"}, 3),
        ({"aggregate": "trimmed", "trim": 0.25}, (2 + 3 + 7) / 3),
        ({"clip": 4}, (1 + 2 + 3 + 4 + 4) / 5),
        ({"outlier": 10}, (1 + 2 + 3 + 7) / 4),
    ],
)
def test_robust_settings_are_keywords(client, name, background, settings, expected):
    team = workers(client, name, "abcde", **settings)
    together(background, *zip(team, [1, 2, 3, 7, 1000], strict=True))
    assert [-worker.parameters["w"] for worker in team] == [pytest.approx(expected)] * 5
    assert team[0].info().rounds.items() >= settings.items()


def test_a_joining_worker_is_held_to_the_declared_settings(client, name, caplog):
    def join(worker, **settings):
        return client.create(name, {"w": 0.0}, rule="sgd", resume=True, worker=worker, **{"workers": 3} | settings)

    a = join("a", quorum=2)
    with pytest.raises(optstate.ResumeMismatch, match="quorum"):
        join("a", quorum=3)
    a.configure(quorum=1)
    join("b", quorum=2)
    assert (a.step({"w": 1}).step, a.info().rounds["quorum"]) == (1, 1)
    assert join("c", quorum=3, override=True).info().rounds["quorum"] == 3
    with pytest.raises(optstate.ResumeMismatch, match="quorum"):
        join("b", quorum=2)

    client.create(name + "-other", {"w": 0.0}, rule="sgd", workers=2, deadline=30, worker="a")
    assert "deadline" in caplog.text


def test_round_settings_travel_with_exports_and_forks(client, name, tmp_path):
    settings = {"quorum": 2, "worker_timeout": 7, "aggregate": "median", "clip": 3, "fragments": 2, "wire": "int8"}
    s = client.create(name, {"v": np.float32([0]), "w": np.float32([0])}, rule="sgd", **settings)
    s.export(tmp_path / "run")
    for copy in (s.fork(name + "-fork"), client.import_file(name + "-import", tmp_path / "run")):
        assert copy.info().rounds == settings


def test_a_worker_follows_a_rewind_if_it_asks_to(client, name):
    a = client.create(name, {"w": 0.0}, rule="sgd", lr=1, workers=2, quorum=1, worker="a", follow_rewinds=True)
    a.step({"w": 1}, extra="first")
    a.step({"w": 1}, extra="second")
    b = client.open(name, worker="b")
    client.open(name).rewind(step=1)
    result = a.step({"w": 100}, extra="third")
    assert (result.late, result.outcome, a.step_count, a.parameters["w"], a.extra) == (True, "rewound", 1, -1, "first")
    with pytest.raises(optstate.TimelineChanged):
        b.step({"w": 100})


@pytest.mark.parametrize("wire", ["int8", "int4"])
def test_rounding_is_fed_back_in_both_directions(client, name, wire):
    random = np.random.default_rng(1)
    exact = held = random.standard_normal(300, np.float32)
    residual = np.zeros(300, np.float32)
    s = client.create(name, {"w": exact}, rule="sgd", lr=1, workers=1, wire=wire, worker="a")
    for round, gradient in enumerate(random.standard_normal((4, 300), np.float32)):
        if round == 2:  # Its heir needs no `wire`, and holds the same bits.
            kept, s = s.residuals, client.open(name, worker="a")
            s.residuals = kept
        with pytest.raises(optstate.InvalidArgument):
            s.step({"w": 9 * gradient}, weight=0)
        s.step({"w": gradient})
        sent = by_definition(gradient + residual, wire)[1]
        residual, exact = gradient + residual - sent, exact - sent
        held = held + by_definition(exact - held, wire)[1]
        assert_array_equal(s.parameters["w"], held, strict=True)
        assert_array_equal(s.state().parameters["w"], exact)


def test_int4_takes_a_seventh_of_the_bytes_each_way(relay, relayed):
    start, gradient = np.random.default_rng(1).standard_normal((2, 1_000_003), np.float32)
    s = relayed.create("run", {"w": start}, rule="sgd", lr=1, workers=1, wire="int4", worker="a")
    relay.sent = relay.received = 0
    s.step({"w": gradient})
    assert max(relay.sent, relay.received) < start.nbytes / 7
    assert_array_equal(s.parameters["w"], relayed.open("run", worker="b").parameters["w"])
    assert np.abs(s.parameters["w"] - (start - gradient)).max() < 1


@pytest.mark.parametrize("wire", [None, "int8"])
def test_an_early_answer_is_dropped_if_a_worker_breaks_off(shared_server, client, name, background, wire):
    ones = np.ones(1 << 21, np.float32)
    client.create(name, {"w": 0 * ones}, rule="sgd", lr=1, workers=2, wire=wire)
    watched, doomed = Relay(shared_server), Relay(shared_server)
    with optstate.connect(watched.address) as first, optstate.connect(doomed.address, retry_for=0) as second:
        a, b = first.open(name, worker="a"), second.open(name, worker="b")
        size = ones.nbytes // (4 if wire else 1)
        watched.received = 0

        def break_off():
            wait_until(lambda: watched.received > size / 8)  # The answer is under way.
            doomed.close()

        doomed.after(size // 2, break_off)
        pending = background(a.step, {"w": 127 * ones})
        with pytest.raises(optstate.OutcomeUnknown):
            b.step({"w": 127_000 * ones})
        client.open(name, worker="b").step({"w": 381 * ones})
        assert pending.result().step == 1
        assert_array_equal(a.parameters["w"], -254 * ones)
    watched.close()


@pytest.mark.parametrize("options", [{"wire": "int8"}, {"wait_for": 1}, {"workers": 1, "wire": ("int4", None)}])
def test_what_only_a_worker_can_use_is_refused_elsewhere(client, name, options):
    with pytest.raises(optstate.InvalidArgument, match="worker"):
        client.create(name, {"w": np.float32(0)}, rule="sgd", **options)
    assert not client.sessions(name)
