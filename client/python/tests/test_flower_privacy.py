import math
import random

import numpy as np
import pytest
from federation import nodes, record, run
from flwr.serverapp import strategy as theirs
from numpy.testing import assert_allclose, assert_array_equal

import optstate
from optstate.flower import FedAdam, FedAvgM

ZERO = {"w": np.zeros(2, np.float32)}
CLIMBERS = nodes(lambda round, node, sent: ({name: array + 1 for name, array in sent.items()}, 1))
PRIVATE = {"noise_multiplier": 1.0, "clipping_norm": 0.5}


@pytest.fixture
def storage(client, name):
    return {"client": client, "session": name, "resume": True}


def test_changes_are_clipped_as_a_whole_and_weigh_the_same(storage):
    initial = {"w": np.zeros(1), "running_mean": np.zeros(1), "seen": np.int64(0), "mask": np.array([-np.inf])}
    changes = [(30.0, 40.0), (0.3, 0.0), (math.nan, 0.0), (1e200, 1e200)]

    def train(round, node, sent):
        w, mean = changes[node]
        return sent | {"w": [w], "running_mean": [mean], "seen": np.int64(77)}, 10**node

    strategy = FedAvgM(noise_multiplier=1e-9, clipping_norm=1, buffers=["running_mean", "mask"], **storage)
    arrays = run(strategy, nodes(train), initial, 1).arrays
    assert_allclose([arrays[name].numpy().item() for name in initial], [0.9 / 4, 0.8 / 4, 0, -np.inf], atol=1e-7)


def test_every_stored_value_has_gaussian_noise_that_no_seed_repeats(client, name):
    initial = {key: np.zeros(50_001, np.float32) for key in ("w", "running_mean", "running_var")}

    def noised(session):
        np.random.seed(0), random.seed(0)
        strategy = FedAdam(client=client, session=session, noise_multiplier=3, clipping_norm=2)
        run(strategy, nodes(lambda round, node, sent: (sent, 1 + node)), initial, 1)
        return strategy.session.state()

    state, other = noised(name), noised(name + "-again")
    for noise in (state.velocity["w"] / 0.1, state.buffers["running_mean"]):
        assert noise.std() == pytest.approx(3 * 2 / 4, rel=0.03)
        assert np.mean(np.abs(noise) < 1.5) == pytest.approx(math.erf(0.5**0.5), abs=0.015)
        assert abs(noise.mean()) < 0.05
    assert abs(np.corrcoef(state.velocity["w"], other.velocity["w"])[0, 1]) < 0.03
    assert state.buffers["running_var"].min() == 0 < state.buffers["running_var"].max()


def test_it_resumes_with_what_the_nodes_last_saw_and_stores_none_of_their_metrics(storage):
    first = run(FedAdam(**PRIVATE, **storage), CLIMBERS, ZERO, 2)
    assert first.train_metrics_clientapp and first.evaluate_metrics_clientapp
    strategy = FedAdam(**PRIVATE, **storage)
    again = run(strategy, CLIMBERS, ZERO, 2)
    assert_array_equal(again.arrays["w"].numpy(), first.arrays["w"].numpy())
    assert not again.train_metrics_clientapp and not again.evaluate_metrics_clientapp
    assert [step.metrics for step in strategy.session.history()] == [{"round": n} | PRIVATE for n in (1, 2)]


def test_no_rewind_fork_or_restart_lowers_the_count_of_noised_rounds(server, direct):
    def train(session, rounds):
        run(strategy := FedAdam(client=direct, session=session, resume=True, **PRIVATE), CLIMBERS, ZERO, rounds)
        return strategy

    train("run", 3).session.rewind(step=1)
    server.restart()
    strategy = train("run", 2)
    assert (strategy.round, strategy.noised_rounds) == (2, 4)
    strategy.session.fork("branch", step=1)
    assert train("branch", 2).noised_rounds == 5


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: theirs.DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 0.5, 4),
        lambda inner: theirs.DifferentialPrivacyClientSideFixedClipping(inner, 1.0, 0.5, 4),
        lambda inner: theirs.DifferentialPrivacyServerSideAdaptiveClipping(inner, 0.1, 4),
        lambda inner: type("Mine", (theirs.DifferentialPrivacyClientSideAdaptiveClipping,), {})(inner, 0.1, 4),
    ],
)
def test_flowers_wrappers_are_refused_before_anything_is_stored(client, name, storage, wrap, opened):
    strategy = FedAdam(**storage)
    if opened:
        strategy.open(record(ZERO))
    with pytest.raises(optstate.Unsupported, match=r"remove the wrapper.*noise_multiplier="):
        run(wrap(strategy), CLIMBERS, ZERO, 1)
    assert [session.step for session in client.sessions(name)] == [0] * opened


def test_a_session_is_private_for_all_its_life_or_none(client, name, storage):
    public = storage | {"session": name + "-public"}
    run(FedAdam(**PRIVATE, **storage), CLIMBERS, ZERO, 1)
    run(FedAdam(**public), CLIMBERS, ZERO, 1)
    client.open(name).rewind(step=0)
    before = client.open(name).timeline
    for options, words in [
        (storage | {"override": True, "eta": 0.5}, "is private"),
        (storage | PRIVATE | {"noise_multiplier": 2}, "override=True"),
        (public | PRIVATE | {"override": True}, "not created private"),
    ]:
        with pytest.raises(optstate.ResumeMismatch, match=words):
            run(FedAdam(**options), CLIMBERS, ZERO, 2)
    assert client.open(name).timeline == before
    louder = storage | PRIVATE | {"noise_multiplier": 2}
    run(FedAdam(override=True, **louder), CLIMBERS, ZERO, 1)
    run(strategy := FedAdam(**louder), CLIMBERS, ZERO, 2)
    assert strategy.session.history()[-1].metrics["noise_multiplier"] == 2


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (FedAdam, {"noise_multiplier": 1}, "both"),
        (FedAdam, PRIVATE | {"noise_multiplier": 0}, "noise_multiplier is 0"),
        (FedAdam, PRIVATE | {"clipping_norm": math.inf}, "clipping_norm is inf"),
        (FedAdam, PRIVATE | {"durability": "checkpoint"}, "count of rounds"),
        (type("S", (FedAdam, theirs.FedMedian), {}), PRIVATE, "sized for the mean"),
    ],
)
def test_what_cannot_be_private_is_refused(storage, kind, options, words):
    with pytest.raises(optstate.InvalidArgument, match=words):
        kind(**options, **storage)
