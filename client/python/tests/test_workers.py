import queue

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from servers import interrupt_when, wait_until

import optstate


def workers(client, name, names, **options):
    client.create(name, {"w": 0.0}, **{"rule": "sgd", "lr": 1, "workers": len(names), **options})
    return [client.open(name, worker=worker) for worker in names]


def test_a_round_is_the_weighted_mean_and_shows_whom_it_waits_for(client, name, background):
    a, b = workers(client, name, "ab", buffers={"variance": 1.0, "batches": np.int64(0)})
    rounds = queue.Queue()
    first = background(
        a.step, {"w": 1}, weight=600, buffers={"variance": 0.5, "batches": 3}, extra="a's", on_wait=rounds.put
    )
    waiting = rounds.get(timeout=30)
    assert (waiting.contributed, waiting.missing) == (["a"], ["b"])
    b.step({"w": 5}, weight=200, buffers={"variance": 0.1, "batches": 2})
    assert first.result().summary.contributors == {"a": 600, "b": 200}
    for worker in (a, b):
        assert (worker.parameters["w"], worker.buffers["batches"]) == (-2, 3)
        assert worker.buffers["variance"] == pytest.approx(0.4)
    assert (a.extra, b.extra, a.state().worker_extra) == ("a's", None, {"a": "a's"})


def test_a_late_worker_catches_up(client, name):
    a, b = workers(client, name, "ab", quorum=1, deadline=0.05)
    a.step({"w": 1})
    result = b.step({"w": 100}, extra="lost")
    assert (result.late, result.summary, b.step_count, b.parameters["w"], b.extra) == (True, None, 1, -1, None)
    assert not b.step({"w": 1}).late
    assert b.parameters["w"] == -2


def test_a_stale_contribution_counts_within_its_bound(client, name):
    a, b = workers(client, name, "ab", quorum=1, max_staleness=1)
    a.step({"w": 1})
    assert not b.step({"w": 1}).late
    b.step({"w": 1})
    assert a.step({"w": 1}).late
    assert a.parameters["w"] == -3


def test_a_takeover_is_told_what_counted(client, name, background):
    a, b = workers(client, name, "ab")
    assert a.takeover == optstate.Takeover(counted_step=None, dropped=False)
    pending = background(a.step, {"w": 1}, extra={"shard": 1})
    b.step({"w": 1})
    pending.result()
    pending = background(a.step, {"w": 100}, extra={"shard": 2})
    wait_until(lambda: b.info().round.contributed == ["a"])
    heir = client.open(name, worker="a")
    assert (heir.takeover, heir.extra) == (optstate.Takeover(counted_step=1, dropped=True), {"shard": 1})
    with pytest.raises(optstate.Displaced):
        pending.result()
    a.close()
    pending = background(heir.step, {"w": 1})
    b.step({"w": 1})
    assert (pending.result().step, heir.parameters["w"]) == (2, -2)


def test_a_quorum_does_not_wait_for_workers_that_have_left(client, name, background):
    a, b, _ = workers(client, name, "abc", quorum=1, deadline=600)
    pending = background(a.step, {"w": 1})
    b.close()
    client.open(name).leave("c")
    assert pending.result(timeout=30).summary.contributors == {"a": 1}


def test_settings_change_one_at_a_time(client, name):
    a, _ = workers(client, name, "ab", deadline=0.01)
    a.configure(quorum=1)
    assert (a.step({"w": 1}).step, a.info().workers) == (1, 2)
    with pytest.raises(optstate.InvalidArgument, match="quorum"):
        a.configure(quorum=3)


@pytest.mark.parametrize("bad", [{"weight": 0}, {"weight": -1}, {"weight": np.nan}, {"gradients": {"w": np.inf}}])
def test_a_bad_contribution_harms_nobody(client, name, background, bad):
    a, b = workers(client, name, "ab")
    pending = background(a.step, {"w": 1})
    with pytest.raises(optstate.InvalidArgument):
        b.step(**{"gradients": {"w": 9}, **bad})
    b.step({"w": 3})
    assert (pending.result().step, a.parameters["w"]) == (1, -2)


def test_a_round_survives_a_restart(server, direct, background):
    a, b = workers(direct, "run", "ab")
    pending = background(a.step, {"w": 1})
    wait_until(lambda: b.info().round.contributed)
    server.restart()
    b.step({"w": 3})
    assert (pending.result().step, a.parameters["w"]) == (1, -2)


def test_a_lost_reply_counts_once_though_others_move_on(direct, relay, relayed, background):
    (b,) = workers(direct, "run", "b", workers=2, quorum=1)
    a = relayed.open("run", worker="a")
    relay.lose_replies()
    pending = background(a.step, {"w": 10})
    wait_until(lambda: direct.info("run").step == 1)
    b.refresh()
    b.step({"w": 1})
    b.step({"w": 1})
    relay.cut()
    result = pending.result()
    assert (result.repeated, result.summary.step, a.step_count, a.parameters["w"]) == (True, 1, 3, -12)


def test_ctrl_c_withdraws_a_waiting_contribution(client, name, background):
    a, b = workers(client, name, "ab")
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: client.info(name).round.contributed)
        a.step({"w": 100})
    assert a.step_count == 0
    pending = background(b.step, {"w": 1})
    a.step({"w": 3})
    assert (pending.result().step, a.parameters["w"]) == (1, -2)


@pytest.mark.parametrize("half", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize(("sends", "receives"), [(True, True), (True, False), (False, True)])
def test_half_precision_on_the_wire(relay, relayed, half, sends, receives):
    def rounded(values, when):
        return values.astype(half).astype(np.float32) if when else values

    start, gradient = np.random.default_rng(1).standard_normal((2, 400_000), np.float32)
    wire = tuple(np.dtype(half).name if used else None for used in (sends, receives))
    s = relayed.create("run", {"w": start}, rule="sgd", lr=1, wire=wire)
    relay.sent = relay.received = 0
    s.step({"w": gradient})
    assert (relay.sent < 0.6 * start.nbytes, relay.received < 0.6 * start.nbytes) == (sends, receives)
    exact = start - rounded(gradient, sends)
    assert_array_equal(s.parameters["w"], rounded(exact, receives), strict=True)
    assert_array_equal(s.state().parameters["w"], exact)


def test_values_that_overflow_float16_travel_whole(client, name):
    s = client.create(name, {"w": np.float32([0, 0])}, rule="sgd", lr=1, wire="float16")
    s.step({"w": [1e6, 1]})
    assert list(s.parameters["w"]) == [-1e6, -1]
