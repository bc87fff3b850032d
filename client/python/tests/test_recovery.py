"""Servers that die, replies that get lost, and Ctrl-C."""

import numpy as np
import pytest
from servers import interrupt_when, wait_until

import optstate

RULES = {
    **{rule: {"momentum": 0.9} for rule in ("momentum", "heavy-ball", "nesterov")},
    "sgd": {"momentum": 0.9, "dampening": 0.1},
    **{rule: {} for rule in ("adam", "adamw", "yogi", "adagrad")},
}
START = {"w": np.linspace(-1, 2, 50, dtype=np.float32)}


def descend(session, steps):
    for _ in range(steps):
        session.step({"w": np.sin(session.probe["w"])})
    return session


def test_every_rule_continues_after_the_server_is_killed(server, direct, client, name):
    sessions = {rule: descend(direct.create(rule, START, rule=rule, lr=0.1, **h), 3) for rule, h in RULES.items()}
    server.restart()
    for rule, session in sessions.items():
        forgetful = descend(session.fork(rule + "-lost", velocity="zero"), 2)
        whole = descend(client.create(name + rule, START, rule=rule, lr=0.1, **RULES[rule]), 5)
        assert descend(session, 2).digest() == whole.digest()
        assert not np.array_equal(forgetful.parameters["w"], whole.parameters["w"])


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("momentum", -3), ("heavy-ball", 1), ("nesterov", 1), ("sgd", -2.9)],
)
def test_the_first_step_uses_a_supplied_velocity(client, name, rule, expected):
    options = {**RULES[rule], "momentum": 0.5}
    s = client.create(name, {"w": 0.0}, velocity={"w": 4}, rule=rule, lr=1, **options)
    s.step({"w": 1})
    assert s.parameters["w"] == pytest.approx(expected)


@pytest.mark.parametrize("restart", [False, True])
def test_a_lost_reply_makes_one_step(server, direct, relay, relayed, background, restart):
    s = relayed.create("run", {"w": 0.0}, rule="sgd", lr=1)
    s.step({"w": 1})
    relay.lose_replies()
    pending = background(s.step, {"w": 2}, extra="second")
    wait_until(lambda: direct.info("run").step == 2)
    if restart:
        server.restart()
    relay.cut()
    result = pending.result()
    assert (result.repeated, result.summary.gradient_norm) == (True, pytest.approx(2))
    assert (s.step_count, s.parameters["w"], s.extra, direct.info("run").step) == (2, -3, "second", 2)


def test_a_cut_in_a_step_or_between_steps_makes_one_step(relay, relayed):
    ones = np.ones(1_000_000, np.float32)
    s = relayed.create("run", {"w": ones}, rule="sgd", lr=1)
    relay.after(ones.nbytes // 2, relay.cut)
    s.step({"w": ones})
    relay.cut()
    s.step({"w": ones})
    assert (s.step_count, set(s.parameters["w"])) == (2, {-1})


@pytest.fixture
def interrupted(direct, relay, relayed):
    """A session whose first step was applied, but broken off by Ctrl-C before its reply came."""
    s = relayed.create("run", {"w": 0.0}, rule="sgd", lr=1)
    relay.lose_replies()
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: direct.info("run").step == 1)
        s.step({"w": 1})
    relay.cut()
    return s


def test_after_ctrl_c_reading_shows_the_truth(interrupted):
    assert (interrupted.step_count, interrupted.parameters["w"]) == (1, -1)
    interrupted.step({"w": 1})
    assert interrupted.parameters["w"] == -2


def test_after_ctrl_c_the_same_step_counts_once(interrupted):
    assert interrupted.step({"w": 1}).repeated
    assert (interrupted.step_count, interrupted.parameters["w"]) == (1, -1)


def test_after_ctrl_c_the_same_step_with_other_bytes_is_refused(interrupted):
    with pytest.raises(optstate.StaleStep, match="had been applied"):
        interrupted.step({"w": 5})
    interrupted.step({"w": 5})
    assert interrupted.parameters["w"] == -6


def test_a_server_that_stays_away_leaves_the_session_usable(server):
    with optstate.connect(server.address, retry_for=2) as client:
        s = client.create("run", {"w": 0.0}, rule="sgd", lr=1)
        server.kill()
        with pytest.raises(optstate.OutcomeUnknown, match=server.address):
            s.step({"w": 1})
        with pytest.raises(optstate.Unavailable, match=server.address):
            optstate.connect(server.address, timeout=0.1)
        server.start()
        assert s.step_count == 0
        s.step({"w": 2})
        assert (s.step_count, s.parameters["w"]) == (1, -2)


def test_lost_steps_are_reported(server, direct):
    s = descend(direct.create("run", START, rule="sgd", durability="checkpoint"), 2)
    s.checkpoint("two")
    descend(s, 1)
    server.restart()
    with pytest.raises(optstate.TimelineChanged):
        descend(s, 1)
    s.refresh()
    assert s.step_count == 2


def test_a_retry_does_not_follow_a_rewind(direct, interrupted):
    direct.open("run").rewind(step=0)
    with pytest.raises(optstate.TimelineChanged):
        interrupted.step({"w": 1})
    assert (interrupted.step_count, interrupted.parameters["w"]) == (0, 0)
