import json
import math
from collections import Counter, OrderedDict
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import optstate


def test_heavy_ball_follows_its_recurrence(client, name):
    s = client.create(name, {"w": [4]}, rule="heavy-ball", lr=0.5, momentum=0.5)
    path = []
    for _ in range(4):
        s.step({"w": s.probe["w"]})
        path.append(s.parameters["w"][0])
    assert path == [2, 0, -1, -1]
    assert (s.step_count, s.rule, s.groups) == (4, "heavy-ball", [{"lr": 0.5, "momentum": 0.5}])
    assert s.state().velocity["w"][0] == 0


def test_nesterov_keeps_probe_and_parameters_apart(client, name):
    s = client.create(name, {"w": 4.0}, rule="nesterov", lr=0.5, momentum=0.5)
    s.step({"w": s.probe["w"]})
    assert (s.parameters["w"], s.probe["w"]) == (2, 1)
    assert client.open(name).probe["w"] == 1
    s.amend(parameters={"w": 10})
    assert (s.parameters["w"], s.probe["w"]) == (10, 9)


@pytest.mark.parametrize(("rule", "expected"), [("momentum", -0.119), ("heavy-ball", -0.2)])
def test_the_two_conventions_differ_when_the_rate_changes(client, name, rule, expected):
    s = client.create(name, {"w": 0.0}, rule=rule, lr=0.1, momentum=0.9)
    s.step({"w": 1})
    s.step({"w": 1}, lr=0.01)
    assert s.parameters["w"] == pytest.approx(expected)
    other = "momentum" if rule == "heavy-ball" else "heavy-ball"
    with pytest.raises(optstate.InvalidArgument, match=rule):
        client.create(name + "b", s.state(), rule=other)
    with pytest.raises(optstate.Error, match=rule):
        s.fork(name + "b", rule=other)
    with pytest.raises(optstate.ResumeMismatch, match=rule):
        client.create(name, {"w": 0.0}, rule=other, lr=0.1, momentum=0.9, resume=True)


def test_any_size_and_layout_crosses_the_wire(client, name):
    rng = np.random.default_rng(0)
    tensors = {
        "large": rng.standard_normal(1_300_003, np.float32),
        "fortran": np.asfortranarray(rng.standard_normal((7, 5))),
        "strided": rng.standard_normal(30, np.float32)[::-3],
        "big-endian": rng.standard_normal(3).astype(">f4"),
        "scalar": np.float32(2),
        "empty": np.zeros((0, 3), np.float32),
        "poids é/重み": rng.standard_normal(2),
        **{f"small.{i}": rng.standard_normal(i, np.float32) for i in range(700)},
    }
    s = client.create(name, tensors, rule="momentum", lr=0.5)
    s.step(tensors)
    for view in (s.parameters, client.open(name).parameters):
        assert list(view) == list(tensors)
        for key, values in tensors.items():
            assert_array_equal(view[key], values / 2, strict=True)


def test_returned_arrays_are_read_only_and_never_change(client, name):
    ones = np.ones(100_000, np.float32)
    s = client.create(name, {"w": ones * 0}, rule="sgd", lr=1)
    held = {}
    for step in range(1, 13):
        s.step({"w": ones})
        if step % 4 == 0 or step == 5:
            held[step] = s.parameters["w"].reshape(100, -1).T[3:]
    for step, view in held.items():
        assert (view == -step).all()
    with pytest.raises(ValueError, match="read-only"):
        s.parameters["w"][0] = 1


def test_a_step_can_replace_add_and_leave_out_tensors(client, name):
    s = client.create(name, {"a": [1.0], "b": [1.0]}, rule="sgd", lr=1, buffers={"count": np.int64(0)})
    replacement = np.array([5.0])
    new = optstate.State({"c": np.array([3.0])}, group_of={"c": 1})
    s.step({"a": [1], "c": [1]}, parameters={"b": replacement}, buffers={"count": 7}, add=new, groups=[{}, {"lr": 2}])
    replacement[0] = 99
    for view in (s, client.open(name)):
        assert {key: value[0] for key, value in view.parameters.items()} == {"a": 0, "b": 5, "c": 1}
        assert_array_equal(view.buffers["count"], np.int64(7), strict=True)
    assert s.state().updates == {"a": 1, "b": 0, "c": 1}


def test_buffers_keep_their_types(client, name):
    buffers = {
        "mask": np.array([True, False]),
        "big": np.array([2**63 + 1], np.uint64),
        "bias": np.array([-np.inf, 1.5], ml_dtypes.bfloat16),
    }
    client.create(name, {"w": 0.0}, rule="sgd", buffers=buffers)
    for key, array in client.open(name).buffers.items():
        assert (array.dtype, array.tobytes()) == (buffers[key].dtype, buffers[key].tobytes())


def test_extra_keeps_its_types(client, name):
    extra = {
        1: (2, [3, (4,)]),
        (1, "a"): -(2**200),
        "plain": [None, True, 1.0, math.inf, "é", b"\xff"],
        "containers": [Counter({30: 1}), OrderedDict(b=1, a=2), {1}, np.float32(1.5)],
        "array": np.arange(6, dtype=np.int16).reshape(2, 3),
    }
    s = client.create(name, {"w": 0.0}, rule="sgd")
    assert s.extra is None
    s.step({"w": 1}, extra=extra)
    s.step({"w": 1})
    assert repr(client.open(name).extra) == repr(s.extra) == repr(extra)
    s.amend(extra=b"from another language")
    assert (client.open(name).extra, s.step_count) == (b"from another language", 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gradients": {"w": np.ones((3, 2))}}, optstate.InvalidArgument, r"'w' has shape \(2, 3\)"),
        ({"gradients": {"v": 1}}, optstate.InvalidArgument, "'v'"),
        ({"gradients": {"w": np.ones((2, 3), complex)}}, optstate.InvalidArgument, "complex"),
        ({"gradients": {"w": None}}, optstate.InvalidArgument, "'w'"),
        ({"gradients": np.ones((2, 3))}, optstate.InvalidArgument, "names"),
        ({"gradients": {"w": np.full((2, 3), np.nan)}}, optstate.NotFinite, "w"),
        ({"gradients": {"w": np.full((2, 3), 1e300)}}, optstate.NotFinite, "w"),
        ({"buffers": {"n": 1.5}}, optstate.InvalidArgument, "'n'"),
        ({"lr": -1}, optstate.InvalidArgument, "lr"),
        ({"lr": "fast"}, optstate.InvalidArgument, "lr"),
        ({"learning_rate": 1}, optstate.InvalidArgument, "learning_rate"),
        ({"nesterov": "false"}, optstate.InvalidArgument, "nesterov"),
        ({"extra": {"model": object()}}, optstate.InvalidArgument, "object"),
        ({"extra": bytes(2 << 20)}, optstate.Error, "extra|harness"),
        ({"metrics": {"loss": None}}, optstate.InvalidArgument, "metrics"),
    ],
)
def test_a_refused_step_changes_nothing(client, name, arguments, error, message):
    ones = np.ones((2, 3), np.float32)
    s = client.create(name, {"w": ones}, rule="sgd", lr=1, buffers={"n": np.int8(0)})
    digest = s.digest()
    with pytest.raises(error, match=message):
        s.step(**{"gradients": {"w": ones}, **arguments})
    assert (s.digest(), s.step_count) == (digest, 0)
    s.step({"w": ones})
    assert not s.parameters["w"].any()


def test_create_and_resume(client, name):
    def create(**options):
        return client.create(name, {"w": 0.0}, **{"rule": "sgd", "lr": 1, **options})

    first = create(resume=True)
    first.step({"w": 1}, lr=2)
    with pytest.raises(optstate.SessionExists, match="resume"):
        create()
    with pytest.raises(optstate.ResumeMismatch, match="lr"):
        create(resume=True, lr=3)
    again = create(resume=True)
    assert (first.resumed, again.resumed, again.parameters["w"], again.groups[0]["lr"]) == (False, True, -2, 2)
    changed = create(resume=True, override=True, lr=3)
    assert (changed.step_count, changed.parameters["w"], changed.groups[0]["lr"]) == (1, -2, 3)


def test_a_bad_metric_or_worker_is_named(client, name):
    s = client.create(name, {"w": [4]}, rule="sgd")
    saved = client.create(name + ".saved", {"w": [4]}, rule=None)
    for send in (partial(s.step, {"w": [1]}), s.amend, partial(saved.save, {"w": [1]})):
        for metrics, message in [({"a": 1, "b": None}, "'b' is not one"), ({3: 1}, "3 needs a"), ([1], "is a list")]:
            with pytest.raises(optstate.InvalidArgument, match=message):
                send(metrics=metrics)
    with pytest.raises(optstate.InvalidArgument, match="a name, such as '3'"):
        client.open(name, worker=3)


def test_a_stale_handle_is_refused_until_it_refreshes(client, name):
    first = client.create(name, {"w": 0.0}, rule="sgd", lr=1)
    second = client.open(name)
    first.step({"w": 1})
    with pytest.raises(optstate.StaleStep) as refusal:
        second.step({"w": 1})
    assert refusal.value.metadata["step"] == "1"
    second.refresh()
    second.step({"w": 1})
    second.rewind(step=1)
    with pytest.raises(optstate.TimelineChanged):
        first.step({"w": 1})


def test_history_checkpoints_rewind_and_fork(client, name):
    s = client.create(name, {"w": [0.0, 0.0]}, rule="heavy-ball", lr=1, momentum=0.5)
    for step in range(1, 5):
        result = s.step({"w": [3, 4]}, metrics={"loss": 1 / step}, extra=step)
        if step == 2:
            s.checkpoint("best")
    assert result.summary.gradient_norm == pytest.approx(5)
    assert [(summary.step, summary.metrics["loss"]) for summary in s.history(after=2)] == [(3, 1 / 3), (4, 1 / 4)]
    assert list(s.inspect(2).carry) == [-1.5, -2]
    with pytest.raises(optstate.CheckpointExists):
        s.checkpoint("best")
    with pytest.raises(optstate.StepNotKept):
        s.state(step=9)

    branch = s.fork(name + "-branch", step=1, lr=2)
    branch.step({"w": [3, 4]})
    assert (list(branch.parameters["w"]), branch.info().parent) == ([-10.5, -14], (name, 1))

    last = s.digest()
    s.rewind(checkpoint="best")
    assert (s.step_count, s.extra, list(s.parameters["w"])) == (2, 2, [-7.5, -10])
    best, left = s.checkpoints()
    assert (best.name, left.step, left.automatic, s.digest(checkpoint=left.name)) == ("best", 4, True, last)
    s.delete_checkpoint("best")
    with pytest.raises(optstate.CheckpointNotFound):
        s.rewind(checkpoint="best")
    assert client.verify(name) == optstate.Verdict([], 2, True)

    assert [found.name for found in client.sessions(name)] == [name, name + "-branch"]
    client.delete(name)
    with pytest.raises(optstate.SessionNotFound):
        client.open(name)


def test_state_and_export_carry_a_whole_run(client, name, tmp_path):
    gradient = {"w": np.linspace(-1, 1, 300_000, dtype=np.float32)}
    s = client.create(name, gradient, rule="adam", amsgrad=True, buffers={"n": np.int32(3)}, extra=(1, 2))
    s.step(gradient)
    path = tmp_path / "run.safetensors"
    s.export(path)
    assert_array_equal(load_file(path)["w"], s.parameters["w"])
    with pytest.raises(optstate.InvalidArgument, match="exists"):
        s.export(path)
    uploaded = client.create(name + "c", {"other": 0.0}, rule="sgd")
    uploaded.upload(s.state())
    copies = [client.create(name + "a", s.state()), client.import_file(name + "b", path), uploaded]
    for session in (s, *copies):
        session.step(gradient)
    assert {(copy.digest(), copy.extra, copy.step_count) for copy in copies} == {(s.digest(), (1, 2), 2)}
    assert list(tmp_path.iterdir()) == [path]


def test_import_of_plain_weights(client, name, tmp_path):
    path = tmp_path / "weights.safetensors"
    with pytest.raises(optstate.InvalidArgument, match=r"weights\.safetensors"):
        client.import_file(name, path)
    save_file({"w": np.ones(2, np.float16), "bn.mean": np.ones(1, np.float32)}, path)
    s = client.import_file(name, path, rule="sgd", velocity="zero", lr=0.5, buffers="bn.*")
    s.step({"w": [1, 1]})
    assert_array_equal(s.parameters["w"], np.float32([0.5, 0.5]), strict=True)
    assert list(s.buffers) == ["bn.mean"]


def test_a_closed_client_says_so(shared_server, name):
    with optstate.connect(shared_server.address) as client:
        s = client.create(name, {"w": 0.0}, rule="sgd")
    with pytest.raises(optstate.Error, match="closed"):
        s.step({"w": 1})
    with pytest.raises(optstate.Error, match="closed"):
        client.sessions()


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2", "complex64", "float4_e2m1fn", "float6_e3m2fn"])
def test_a_buffer_keeps_any_type_that_safetensors_has(client, name, kind):
    values = np.array([[0.5, -1], [3, 6]]).astype(getattr(ml_dtypes, kind, kind))
    s = client.create(name, {"w": 0.0}, buffers={"b": values}, rule="sgd")
    assert (s.buffers["b"].dtype, s.buffers["b"].tolist()) == (values.dtype, [[0.5, -1], [3, 6]])
    s.amend(buffers={"b": values.T})
    assert s.state().buffers["b"].tolist() == [[0.5, 3], [-1, 6]]


def test_four_bit_numbers_are_exported_with_the_first_in_the_low_half(client, name, tmp_path):
    values = np.array([0.5, -6]).astype(ml_dtypes.float4_e2m1fn)  # 0b0001 and 0b1111.
    client.create(name, {"w": 0.0}, buffers={"b": values}, rule="sgd").export(tmp_path / "run")
    content = (tmp_path / "run").read_bytes()
    size = int.from_bytes(content[:8], "little")
    start, end = json.loads(content[8 : 8 + size])["b"]["data_offsets"]
    assert content[8 + size :][start:end] == b"\xf1"
