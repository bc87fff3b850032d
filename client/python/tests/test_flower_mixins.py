"""Flower's other strategies, mixed into ours, against the same mixture of Flower's own classes."""

import numpy as np
import pytest
from federation import nodes, record, serve
from flwr.serverapp import strategy as theirs
from numpy.testing import assert_allclose

import optstate
from optstate import flower as ours

INITIAL = {"w": np.ones(3, np.float32), "running_mean": np.zeros(2, np.float32), "count": np.int64(2**62 + 1)}


def poisoned(round, node, sent):
    change = np.float32(-1e4 if node == 6 else np.random.default_rng([round, node]).uniform(0.5, 1, 3))
    return sent | {"w": sent["w"] + change, "running_mean": np.float32([node, change.min()])}, 1 + node


def run(strategy, rounds, initial=INITIAL):
    app = nodes(poisoned)
    return serve(lambda grid: strategy.start(grid, record(initial), rounds), app, count=7).arrays


class Shortest(theirs.FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, sorted(replies, key=lambda m: m.metadata.src_node_id)[:2])


@pytest.mark.parametrize("base", ["FedAdam", "FedAvgM"])
@pytest.mark.parametrize(
    ("mixin", "options"),
    [
        (theirs.FedTrimmedAvg, {}),
        (theirs.FedTrimmedAvg, {"beta": 0.4}),
        (theirs.FedMedian, {}),
        (theirs.Krum, {"num_malicious_nodes": 1}),
        (theirs.MultiKrum, {"num_malicious_nodes": 1, "num_nodes_to_select": 3}),
        (theirs.Bulyan, {"num_malicious_nodes": 1}),
        (Shortest, {}),
    ],
)
def test_a_mixin_aggregates_and_the_run_resumes(client, name, base, mixin, options):
    own = {"server_momentum": 0.5} if base == "FedAvgM" else {}
    reference = type("Reference", (getattr(theirs, base), mixin), {})(**own)
    vars(reference).update(options)
    mixed = type("Mixed", (getattr(ours, base), mixin), {})
    initial = INITIAL if mixin is theirs.FedMedian else {"w": INITIAL["w"], "running_mean": INITIAL["running_mean"]}
    for rounds in (1, 3):
        strategy = mixed(client=client, session=name, resume=True, min_train_nodes=7, **own, **options)
        arrays = run(strategy, rounds, initial)
    assert strategy.min_train_nodes == 7
    assert arrays["running_mean"].numpy()[1] > 0
    if mixin is theirs.FedMedian:
        assert arrays["count"].numpy() == INITIAL["count"]
    if "Krum" in mixin.__name__ or mixin is theirs.Bulyan:  # Flower's step moves the statistics that these compare.
        assert arrays["w"].numpy().min() > 1
    else:
        assert_allclose(arrays["w"].numpy(), run(reference, 3, initial)["w"].numpy(), rtol=1e-5)


def test_a_mixin_that_declines_to_aggregate_leaves_the_model(client, name):
    strategy = type("S", (ours.FedAdam, theirs.Bulyan), {})(client=client, session=name, num_malicious_nodes=2)
    assert_allclose(run(strategy, 1)["w"].numpy(), 1)
    assert (strategy.round, strategy.session.step_count) == (1, 0)


def test_a_mixin_that_only_configures_keeps_the_mean(client, name):
    strategy = type("S", (ours.FedAvgM, theirs.FedProx), {})(client=client, session=name, proximal_mu=0.1)
    assert strategy.proximal_mu == 0.1
    assert run(strategy, 1)["w"].numpy().max() < -1000


class Unreached:
    def aggregate_train(self, server_round, replies): ...


@pytest.mark.parametrize(
    ("bases", "words"),
    [
        ((theirs.FedTrimmedAvg, ours.FedAdam), "list it after"),
        ((ours.FedAdam, theirs.FedYogi), "a step of its own"),
        ((ours.FedAvgM, theirs.FedXgbBagging), "a step of its own"),
        ((ours.FedAdam, theirs.QFedAvg), "client_learning_rate"),
        ((ours.FedAdam, Unreached), "derive it from FedAvg"),
    ],
)
def test_a_mixture_that_cannot_work_is_refused_when_it_is_made(client, name, bases, words):
    with pytest.raises(optstate.Unsupported, match=words):
        type("S", bases, {})(client=client, session=name)
