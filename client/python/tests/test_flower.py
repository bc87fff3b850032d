import math

import numpy as np
import pytest
import torch
from federation import Array, ArrayRecord, MetricRecord, arrays_of, nodes, record, run, serve
from flwr.app import ConfigRecord
from flwr.serverapp import strategy as theirs
from numpy.testing import assert_allclose, assert_array_equal

import optstate
from optstate.flower import FedAdam, FedAvgM

ZERO = {"w": np.zeros(2, np.float32)}
CLIMBERS = nodes(lambda round, node, sent: ({name: array + 1 for name, array in sent.items()}, 1))


@pytest.fixture
def storage(client, name):
    return {"client": client, "session": name, "resume": True}


def final(result, name="w"):
    return result.arrays[name].numpy()


@pytest.mark.parametrize("named", [True, False])
def test_batch_norm_statistics_are_averaged_apart_from_the_rule(storage, named):
    state = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).state_dict()
    initial = arrays_of(ArrayRecord(state if named else [tensor.numpy() for tensor in state.values()]))
    *_, mean, variance, counter = initial

    def train(round, node, sent):
        return sent | {
            mean: np.float32([node, 0]),
            variance: np.float32([0.01] * 2),
            counter: sent[counter] + node,
        }, 1 + node

    assert final(run(theirs.FedAvgM(server_momentum=0.9), nodes(train), initial, 2), variance)[0] < 0
    strategy = FedAvgM(server_momentum=0.9, **storage)
    for rounds in (1, 2, 3):
        result = run(strategy, nodes(train), initial, rounds)
        changed = {mean: np.float32([2, 0]), variance: np.float32([0.01] * 2), counter: np.int64(3 * rounds)}
        for name, expected in (initial | changed).items():
            assert_array_equal(final(result, name), expected, strict=True)
    assert list(strategy.session.buffers) == [mean, variance, counter]


@pytest.mark.parametrize(
    ("buffers", "expected"),
    [
        (None, ["bn/moving_mean", "on"]),
        ([], ["on"]),
        ("m[0]", ["m[0]", "on"]),
        (["*mean", 7], ["bn/moving_mean", "7", "on"]),
    ],
)
def test_buffers_can_be_chosen(storage, buffers, expected):
    strategy = FedAdam(buffers=buffers, **storage)
    strategy.open(record(ZERO | {"bn/moving_mean": 0.0, "m[0]": 0.0, "7": 0.0, "on": True}))
    assert list(strategy.session.buffers) == expected


def test_arrays_of_many_blocks_and_any_layout_are_averaged(storage):
    values = np.random.default_rng(0).standard_normal((4, 300, 500), np.float32)
    layouts = [np.ascontiguousarray, np.asfortranarray, np.float64, lambda array: array.astype(">f4")]
    app = nodes(lambda round, node, sent: ({"w": layouts[node](values[node])}, 1 + node))
    result = run(FedAvgM(**storage), app, {"w": np.ones((300, 500), np.float32)}, 1)
    assert_allclose(final(result), np.average(values, axis=0, weights=[1, 2, 3, 4]), atol=1e-6)


def test_what_no_client_changes_keeps_its_bits(storage):
    initial = {"w": np.float32([0.1, 1 / 3]), "mask": np.float32([0.1, -np.inf]), "big": np.int64(2**62 + 1)}
    result = run(FedAdam(buffers="mask", **storage), nodes(lambda round, node, sent: (sent, 3 + node)), initial, 3)
    for name, array in initial.items():
        assert_array_equal(final(result, name), array, strict=True)


def test_a_half_precision_model_has_float32_masters(storage):
    strategy = FedAvgM(server_learning_rate=2**-13, **storage)
    result = run(strategy, CLIMBERS, {"w": np.float16(1)}, 8)
    assert_array_equal(final(result), np.float16(1 + 2**-10), strict=True)


@pytest.mark.parametrize(
    ("arrays", "weight", "words"),
    [
        ({"w": [0, math.nan]}, 1, "'w' holds a value that is not finite"),
        ({"w": [0, 1e300]}, 1, "'w' holds a value that is not finite"),
        ({"w": [1.0]}, 1, "shape"),
        ({"w": ["a", "b"]}, 1, "not real numbers"),
        (ArrayRecord({"w": Array("float32", (2,), "numpy.ndarray", b"")}), 1, "array 'w'"),
        (ZERO | {"v": 1.0}, 1, "'v' is not one of the model's"),
        ({}, 1, "'w' is missing"),
        *((ZERO, weight, "'num-examples' is") for weight in (0, -1, math.nan, math.inf, [1])),
    ],
)
def test_a_bad_reply_is_refused_by_name_and_harms_nobody(storage, caplog, arrays, weight, words):
    def train(round, node, sent):
        return (arrays, weight) if node == 3 or round == 2 else ({"w": sent["w"] + node}, 5)

    strategy = FedAvgM(**storage)
    assert_array_equal(final(run(strategy, nodes(train), ZERO, 1)), [1, 1])
    assert "node 103 was refused" in caplog.text and words in caplog.text
    with pytest.raises(optstate.InvalidArgument, match="round 2 has no reply that can count"):
        run(strategy, nodes(train), ZERO, 2)
    assert (strategy.round, strategy.session.step_count) == (1, 1)


def test_the_order_and_ids_of_nodes_do_not_matter(client, name):
    def digest(session, values):
        strategy = FedAvgM(client=client, session=session)
        run(strategy, nodes(lambda round, node, sent: ({"w": values[node]}, 1e308)), {"w": 0.0}, 1)
        return strategy.session.digest()

    assert digest(name, [1e20, 1.0, -1e20, 3.0]) == digest(name + "-other", [-1e20, 1e20, 3.0, 1.0])


def test_a_run_is_never_replaced_or_continued_unasked(client, name, storage):
    run(FedAdam(**storage), CLIMBERS, ZERO, 2)
    before = client.open(name).digest()
    with pytest.raises(optstate.SessionExists, match="resume"):
        run(FedAdam(client=client, session=name), CLIMBERS, ZERO, 3)
    for strategy, initial, rounds, words in [
        (FedAvgM(**storage), ZERO, 3, "rule"),
        (FedAdam(eta=0.5, **storage), ZERO, 3, "lr"),
        (FedAdam(**storage), {"v": ZERO["w"]}, 3, '"v"'),
        (FedAdam(**storage), ZERO, 1, "the total"),
    ]:
        with pytest.raises(optstate.ResumeMismatch, match=words):
            run(strategy, CLIMBERS, initial, rounds)
    assert client.open(name).digest() == before
    result = run(strategy := FedAdam(eta=0, override=True, **storage), CLIMBERS, ZERO, 3)
    assert_array_equal(final(result), strategy.session.state(step=2).parameters["w"])


def test_a_session_of_another_harness_is_left_alone(client, name, storage):
    client.create(name, ZERO, rule="sgd", lr=1, extra={"epoch": 3})
    with pytest.raises(optstate.ResumeMismatch, match="another harness"):
        run(FedAvgM(**storage), CLIMBERS, ZERO, 1)


@pytest.mark.parametrize(
    ("options", "initial", "words"),
    [
        ({"buffers": ["*.runing_var"]}, ZERO, "runing_var"),
        ({"client": None}, ZERO, "client"),
        ({"nesterov": True}, ZERO, "momentum"),
        ({}, {}, "initial arrays"),
    ],
)
def test_bad_arguments_are_named(storage, options, initial, words):
    with pytest.raises(optstate.InvalidArgument, match=words):
        run(FedAvgM(**storage | options), CLIMBERS, initial, 1)


def test_a_subclass_can_schedule_the_rate_and_edit_the_model(storage):
    def customized(base):
        class Clipped(base):
            def aggregate_train(self, server_round, replies):
                self.eta = 0.1 * server_round
                arrays, metrics = super().aggregate_train(server_round, replies)
                return record({"w": np.minimum(arrays["w"].numpy(), np.float32([0.05, 9]))}), metrics

        return Clipped

    run(customized(FedAdam)(**storage), CLIMBERS, ZERO, 2)
    result = run(customized(FedAdam)(**storage), CLIMBERS, ZERO, 4)
    assert_allclose(final(result), final(run(customized(theirs.FedAdam)(), CLIMBERS, ZERO, 4)), rtol=1e-6)


def test_a_loop_of_ones_own_resumes_and_follows_a_rewind(storage):
    def loop(grid):
        strategy = FedAvgM(**storage)

        def train(round, arrays):
            messages = strategy.configure_train(round, arrays, ConfigRecord(), grid)
            return strategy.aggregate_train(round, grid.send_and_receive(messages))[0]

        arrays = strategy.open(record(ZERO))
        arrays = train(strategy.round + 1, arrays)
        with pytest.raises(optstate.ResumeMismatch, match="round 3 cannot follow"):
            train(3, arrays)
        strategy.session.rewind(step=1)
        with pytest.raises(optstate.StaleStep, match="open"):
            train(2, arrays)
        return train(2, strategy.open(record(ZERO)))

    run(FedAvgM(**storage), CLIMBERS, ZERO, 2)
    assert_array_equal(serve(loop, CLIMBERS)["w"].numpy(), [2, 2])


def test_a_second_server_app_on_the_session_stops_the_first(storage):
    def rival(round, arrays):
        if round == 1:
            run(FedAvgM(**storage), CLIMBERS, ZERO, 2)

    with pytest.raises(optstate.StaleStep):
        run(FedAvgM(**storage), CLIMBERS, ZERO, 3, evaluate_fn=rival)
    assert_array_equal(final(run(FedAvgM(**storage), CLIMBERS, ZERO, 3)), [3, 3])


def test_steps_record_the_round_and_large_metrics_make_room(storage, caplog, monkeypatch):
    def large(round, arrays):
        return MetricRecord({"matrix": [0.5] * 45_000})

    monkeypatch.setattr(theirs.Result, "__repr__", lambda self: "")  # Formatting it would take seconds.
    strategy = FedAvgM(**storage)
    assert list(run(strategy, CLIMBERS, ZERO, 2, evaluate_fn=large).evaluate_metrics_serverapp) == [0, 1, 2]
    assert list(run(strategy, CLIMBERS, ZERO, 2).evaluate_metrics_serverapp) == [1, 2]
    assert "lacks metrics before round 1" in caplog.text
    assert strategy.session.history()[1].metrics == {"round": 2, "replies": 4, "loss": pytest.approx(77 / 240)}
