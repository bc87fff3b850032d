"""Workers that fail, lag or are replaced, seen through the client."""

from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from servers import Relay, wait_until
from test_workers import workers

import optstate


@pytest.fixture
def play(background):
    def play(*turns):
        """Sends (worker, arguments of step) pairs in this order of arrival, and returns the last one's result."""
        pending = []
        for worker, arguments in turns[:-1]:
            pending.append(background(worker.step, **arguments))
            wait_until(lambda worker=worker: worker.worker in turns[-1][0].info().round.contributed)
        result = turns[-1][0].step(**turns[-1][1])
        assert [future.result().step for future in pending] == [result.step] * len(pending)
        return result

    return play


def sends(value, **options):
    return {"gradients": {"w": value}, **options}


def test_a_falling_variance_gets_no_momentum(client, name, play):
    team = workers(client, name, "abc", momentum=0.9, buffers={"variance": np.float32(1), "batches": np.int64(0)})
    for round in range(1, 4):
        play(*((w, sends(1, weight=i + 1, buffers={"variance": 0.01, "batches": round})) for i, w in enumerate(team)))
        for worker in team:
            assert_array_equal(worker.buffers["variance"], np.float32(0.01), strict=True)
            assert_array_equal(worker.buffers["batches"], np.int64(round), strict=True)


@pytest.mark.parametrize("fault", ["nan", "partial", "disconnect"])
def test_one_of_three_fails_and_the_other_two_make_the_round(shared_server, client, name, play, fault):
    ones = np.ones(1 << 20, np.float32)
    client.create(name, {"w": 0 * ones}, rule="sgd", lr=1, workers=3, quorum=2)
    if fault == "disconnect":
        relay = Relay(shared_server)
        with optstate.connect(relay.address, retry_for=0.2) as relayed, pytest.raises(optstate.OutcomeUnknown):
            relay.after(ones.nbytes // 2, relay.close)
            relayed.open(name, worker="c").step({"w": 1000 * ones})
    else:
        with pytest.raises(optstate.InvalidArgument, match=r'worker "c".*"w"'):
            client.open(name, worker="c").step({"w": np.append(ones[1:], np.nan)} if fault == "nan" else {})
    a, b = (client.open(name, worker=worker) for worker in "ab")
    assert play((a, sends(ones)), (b, sends(3 * ones))).summary.contributors == {"a": 1, "b": 1}
    assert_array_equal(a.parameters["w"], -2 * ones)


def test_weights_that_are_all_zero_change_nothing(client, name):
    team = workers(client, name, "ab")
    before = team[0].digest()
    for worker in team:
        with pytest.raises(optstate.InvalidArgument, match=f'worker "{worker.worker}": the weight is 0'):
            worker.step({"w": 1}, weight=0)
    assert (team[0].digest(), team[0].info().round.contributed) == (before, [])


def test_the_deadline_closes_a_round_only_with_its_quorum(client, name, background, play):
    a, b, _ = workers(client, name, "abc", quorum=2, deadline=0.2)
    seen = []
    result = play((a, sends(1, on_wait=seen.append)), (b, sends(3)))
    assert (result.summary.contributors, b.parameters["w"]) == ({"a": 1, "b": 1}, -2)
    assert result.summary.time >= seen[0].deadline
    pending = background(a.step, {"w": 1})
    with pytest.raises(TimeoutError):
        pending.result(timeout=0.5)
    b.step({"w": 1})
    assert (pending.result().step, a.parameters["w"]) == (2, -3)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_the_order_of_arrival_does_not_matter(client, name, play, order):
    team, values = workers(client, name, "abc"), [1e20, 1, -1e20]
    play(*((team[i], sends(values[i])) for i in order))
    assert team[0].parameters["w"] == -((1e20 + 1) - 1e20) / 3


def test_replacing_a_worker_changes_no_bit(client, name, play):
    def run(session, replace):
        a, b = workers(client, session, "ab", lr=0.7, momentum=0.9, nesterov=True)
        for round in range(1, 4):
            if replace and round == 3:
                b = client.open(session, worker="b")
            play((a, sends(0.1 * round)), (b, sends(b.parameters["w"] / 3, weight=7)))
        return a.digest()

    assert run(name, replace=True) == run(name + "-steady", replace=False)
