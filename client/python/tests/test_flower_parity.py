"""Each strategy against Flower's own, and against its uninterrupted self."""

import numpy as np
import pytest
import torch
from federation import Crash, MetricRecord, arrays_of, nodes, run
from flwr.serverapp import strategy as theirs
from numpy.testing import assert_allclose, assert_array_equal

from optstate import flower as ours

ROUNDS, SILENT_ROUNDS = 20, (1, 9, 10)
INITIAL = {
    "z.weight": np.random.default_rng(0).standard_normal((7, 5), np.float32),
    "z.running_var": np.ones(5, np.float32),
    "z.num_batches_tracked": np.int64(0),
    "a.bias": np.zeros(3, np.float32),
    "temperature": np.float32(1),
}
TRAINED = ["z.weight", "a.bias", "temperature"]
CASES = [
    ("FedAvgM", {}),
    ("FedAvgM", {"server_learning_rate": 0.5}),
    ("FedAvgM", {"server_learning_rate": 0.7, "server_momentum": 0.9}),
    ("FedAdam", {}),
    ("FedAdam", {"eta": 0.03, "beta_1": 0.5, "beta_2": 0.9, "tau": 0.1}),
    ("FedYogi", {}),
    ("FedYogi", {"eta": 0.1, "beta_1": 0.5, "beta_2": 0.8, "tau": 0.1}),
    ("FedAdagrad", {}),
    ("FedAdagrad", {"eta": 0.5, "tau": 0.1}),
]


def replies(round, node, sent=None):
    """The same for every strategy, whatever it sent."""
    if round in SILENT_ROUNDS or (round + node) % 5 == 0:
        return None
    random = np.random.default_rng([round, node])
    trained = {name: np.float32(INITIAL[name] + random.standard_normal(INITIAL[name].shape)) for name in TRAINED}
    return INITIAL | trained | {"z.running_var": np.full(5, 0.01, np.float32)}, 10 + 37 * node


def watch(seen):
    def evaluate_fn(round, arrays):
        seen[round] = arrays_of(arrays)
        return MetricRecord({"round": round})

    return evaluate_fn


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_it_follows_flower_through_a_restart_of_both_servers(server, direct, kind, options):
    def crashing(round, node, sent):
        if round == 11:
            raise Crash
        return replies(round, node)

    def strategy():
        return getattr(ours, kind)(client=direct, session="run", resume=True, **options)

    expected, actual = {}, {}
    reference = run(getattr(theirs, kind)(**options), nodes(replies), INITIAL, ROUNDS, evaluate_fn=watch(expected))
    with pytest.raises(Crash):
        run(strategy(), nodes(crashing), INITIAL, ROUNDS, evaluate_fn=watch(actual))
    server.restart()
    resumed = strategy()
    result = run(resumed, nodes(replies), INITIAL, ROUNDS, evaluate_fn=watch(actual))

    assert isinstance(resumed, getattr(theirs, kind))
    assert (resumed.round, resumed.session.step_count) == (ROUNDS, ROUNDS - len(SILENT_ROUNDS))
    for round in range(ROUNDS + 1):
        for name in TRAINED:
            assert_allclose(actual[round][name], expected[round][name], rtol=0, atol=2e-6)
    assert [(name, a.dtype, a.shape) for name, a in arrays_of(result.arrays).items()] == [
        (name, a.dtype, a.shape) for name, a in INITIAL.items()
    ]
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp"):
        assert list(getattr(result, kind)) == list(getattr(reference, kind))
        for round, metrics in getattr(reference, kind).items():
            assert dict(getattr(result, kind)[round]) == {name: pytest.approx(v) for name, v in metrics.items()}


def test_nesterov_is_pytorchs(client, name):
    strategy = ours.FedAvgM(client=client, session=name, server_learning_rate=0.7, server_momentum=0.9, nesterov=True)
    result = run(strategy, nodes(replies), INITIAL, ROUNDS)
    weight = torch.tensor(INITIAL["z.weight"], dtype=torch.float64)
    optimizer = torch.optim.SGD([weight], lr=0.7, momentum=0.9, nesterov=True)
    for round in range(1, ROUNDS + 1):
        if answers := [answer for node in range(4) if (answer := replies(round, node))]:
            mean = np.average([a["z.weight"] for a, _ in answers], axis=0, weights=[float(w) for _, w in answers])
            weight.grad = weight - torch.tensor(mean)
            optimizer.step()
    assert_allclose(result.arrays["z.weight"].numpy(), weight, rtol=0, atol=2e-6)


@pytest.mark.parametrize("phase", ["training", "evaluation", "central evaluation"])
def test_a_restart_repeats_only_what_was_broken_off(client, name, phase):
    def attempt(session, fatal):
        calls = []

        def note(kind, round):
            if (kind, round) == fatal:
                raise Crash
            if (kind, round) not in calls:
                calls.append((kind, round))

        def train(round, node, sent):
            note("training", round)
            return {"w": 0.9 * sent["w"] + 0.1 * node}, 1 + node / 3

        strategy = ours.FedAdam(client=client, session=session, resume=True)
        app = nodes(train, lambda round: note("evaluation", round))
        result = run(strategy, app, {"w": np.arange(50.0)}, 4, evaluate_fn=lambda r, _: note("central evaluation", r))
        return calls, result, strategy.session.digest()

    every_call, expected, digest = attempt(name + "-steady", None)
    with pytest.raises(Crash):
        attempt(name, (phase, 3))
    calls, result, resumed_digest = attempt(name, None)
    assert calls == every_call[every_call.index((phase.removeprefix("central "), 3)) :]
    assert (resumed_digest, str(result)) == (digest, str(expected))

    calls, result, _ = attempt(name, None)
    assert (calls, str(result)) == ([], str(expected))
    assert_array_equal(result.arrays["w"].numpy(), expected.arrays["w"].numpy())
