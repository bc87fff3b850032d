"""Sessions without a rule, through the NumPy client."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file
from servers import interrupt_when

import optstate

KINDS = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64"
NARROW = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn float6_e2m3fn"


def noise(seed, size=3_000_000):
    return np.random.default_rng(seed).random(size, np.float32)


def assert_holds(arrays, expected):
    def described(each):
        return {key: (array.dtype, array.shape, array.tobytes()) for key, array in each.items()}

    assert described(arrays) == described(expected)


@pytest.fixture(params=["shared memory", "tcp"])
def either(request, tmp_path):
    if request.param == "tcp":
        yield request.getfixturevalue("client")
        return
    with optstate.local(tmp_path / "data") as client:
        yield client


def test_every_type_and_layout_comes_back_as_it_was(either, name):
    kinds = [*map(np.dtype, KINDS.split()), *(np.dtype(getattr(ml_dtypes, kind)) for kind in NARROW.split())]
    arrays = {kind.name: np.arange(1.0, 13).reshape(3, 4).astype(kind) for kind in kinds}
    arrays |= {"transposed": noise(0, 60_000).reshape(200, 300).T, "empty": np.zeros((0, 3)), "scalar": np.array(7)}
    arrays |= {"not finite": np.array([np.nan, np.inf]), "large": noise(1)}
    session = either.create(name, arrays)
    assert_holds(session.parameters, arrays)
    arrays = {key: array[::-1] if array.ndim else array for key, array in arrays.items()}
    session.save(arrays)
    assert_holds(session.parameters, arrays)
    assert_holds(either.open(name).parameters, arrays)


def test_saves_have_a_history_like_steps(either, name, tmp_path):
    session = either.create(name, {"w": np.zeros(2)}, rule=None, extra={"seen": 0})
    session.save({"w": np.ones(2)}, metrics={"loss": 0.5})
    session.checkpoint("first")
    session.save({"w": np.ones(3, np.int8), "b": np.ones(1)}, extra={"seen": 9}, metrics={"loss": 0.25}, step=10)
    assert [(each.step, each.metrics["loss"]) for each in session.history()] == [(1, 0.5), (10, 0.25)]
    again = either.create(name, {"w": np.zeros(2)}, resume=True)
    assert (again.resumed, again.step_count, again.extra) == (True, 10, {"seen": 9})
    session.export(tmp_path / "file")
    exported = {key: array for key, array in load_file(tmp_path / "file").items() if key != "optstate/extra"}
    assert_holds(exported, {"w": np.ones(3, np.int8), "b": np.ones(1)})
    session.rewind(checkpoint="first")
    assert (session.step_count, session.extra) == (1, {"seen": 0})
    assert_holds(session.fork(name + "-fork").parameters, {"w": np.ones(2)})
    with pytest.raises(optstate.TimelineChanged):
        again.save({})


def test_a_handle_reads_its_own_save_after_another_has_gone_on(client, name):
    first = client.create(name, {})
    first.save({"w": np.ones(1)})
    client.open(name).save({"w": np.zeros(1)})
    assert first.parameters["w"] == 1
    with pytest.raises(optstate.StaleStep):
        first.save({"w": np.ones(1)})


def test_only_what_changed_is_stored_and_an_edit_anywhere_is_a_change(either, name):
    frozen, session = noise(0), either.create(name, {})
    session.save({"frozen": frozen, "trained": noise(1, 1000)})
    before = session.info().stored_bytes
    session.save({"frozen": frozen, "trained": noise(2, 1000)})
    session.save({"new": noise(3, 1000), "frozen": frozen})
    assert session.info().stored_bytes - before < frozen.nbytes / 10
    frozen[-1] += 1
    session.save({"new": noise(3, 1000), "frozen": frozen})
    assert_holds(either.open(name).parameters, {"new": noise(3, 1000), "frozen": frozen})


def test_what_the_server_has_is_not_sent(relayed, relay, name):
    relayed.create(name, {}).save({"frozen": noise(0)})
    session, before = relayed.open(name), relay.sent
    for seed in (1, 2):
        session.save({"frozen": noise(0), "trained": noise(seed, 1000)})
    assert relay.sent - before < 50_000


def test_a_save_counts_once_though_the_server_is_killed_in_it(relayed, relay, server, name):
    session = relayed.create(name, {})
    relay.after(5_000_000, server.restart)
    session.save({"w": noise(0)})
    assert relayed.info(name).step == 1
    assert_holds(relayed.open(name).parameters, {"w": noise(0)})


def test_a_handle_goes_on_after_ctrl_c_in_a_save_that_was_applied(relayed, relay, direct, name):
    session = relayed.create(name, {})
    relay.lose_replies()
    interrupt_when(lambda: direct.info(name).step == 1)
    with pytest.raises(KeyboardInterrupt):
        session.save({})
    relay.cut()
    session.save({"w": np.ones(1)})
    assert session.step_count == 2


def test_many_tensors(either, name):
    arrays = {f"layer.{index}.weight": np.full(index % 3, index) for index in range(3000)}
    session = either.create(name, {})
    session.save(arrays)
    assert_holds(session.parameters, arrays)


def test_mistakes_are_named_and_change_nothing(client, name):
    session = client.create(name, {"w": np.ones(1)})
    session.save({"w": np.ones(1)}, step=5)
    for arrays, options, cause in [
        ([1.0], {}, "must map"),
        ({"w": np.array(["a"])}, {}, "'w'"),
        ({3: np.ones(1)}, {}, "name"),
        ({"": np.ones(1)}, {}, "name"),
        ({}, {"step": 4}, "step"),
        ({}, {"step": -1}, "step"),
        ({}, {"metrics": {"loss": "low"}}, "metrics"),
        ({}, {"extra": object()}, "extra"),
    ]:
        with pytest.raises(optstate.InvalidArgument, match=cause):
            session.save(arrays, **options)
    with pytest.raises(optstate.InvalidArgument, match="advances by save"):
        session.step({"w": np.ones(1)})
    with pytest.raises(optstate.InvalidArgument, match="advances by step"):
        client.create(name + "-sgd", {"w": [1.0]}, rule="sgd", lr=0.1).save({})
    with pytest.raises(optstate.InvalidArgument, match="rule"):
        client.create(name + "-lr", {"w": [1.0]}, lr=0.1)
    assert (client.info(name).step, session.parameters["w"]) == (5, 1)
