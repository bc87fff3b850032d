"""Importing a model that was saved in shards, and exports that are broken off."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import optstate
from optstate import _binary, _files

WEIGHTS = {f"layer{i}.weight": np.random.default_rng(i).normal(size=(300, 300 + i)).astype("f4") for i in range(6)}
SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
INDEX = "model.safetensors.index.json"


def save_model(folder, shards=SHARDS):
    folder.mkdir()
    homes = {name: shards[i % len(shards)] for i, name in enumerate(WEIGHTS)}
    for shard in shards:
        save_file({name: WEIGHTS[name] for name in homes if homes[name] == shard}, folder / shard, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "my model")


@pytest.fixture(params=["python", "command"])
def load(request, client, name):
    """Imports a path, and returns the parameters."""

    def load(path):
        if request.param == "python":
            return client.import_file(name, path, rule="sgd", velocity="zero", lr=1).parameters
        flags = ["--rule", "sgd", "--zero-velocity", "--lr", "1", "--server", client.address]
        done = subprocess.run([_binary.PATH, "import", name, path, *flags], capture_output=True, text=True)
        if done.returncode:
            assert done.returncode == 2, done.stderr
            raise optstate.InvalidArgument(done.stderr)
        return client.open(name).parameters

    return load


def assert_whole(parameters):
    assert parameters.keys() == WEIGHTS.keys()
    for name, values in WEIGHTS.items():
        np.testing.assert_array_equal(parameters[name], values)


def rewrite_index(model, change):
    homes = json.loads((model / INDEX).read_text())["weight_map"]
    (model / INDEX).write_text(json.dumps({"weight_map": change(homes)}))


@pytest.mark.parametrize("given", ["folder", "index", "UTF-16 index", "folder without an index", "folder of one file"])
def test_a_model_is_imported_whole(load, model, given):
    if given == "UTF-16 index":
        (model / INDEX).write_text((model / INDEX).read_text(), "utf-16", newline="\r\n")
    if given in ("folder without an index", "folder of one file"):
        (model / INDEX).unlink()
    if given == "folder of one file":
        for shard in SHARDS:
            (model / shard).unlink()
        save_file(WEIGHTS, model / "model.safetensors")
    assert_whole(load(model if given.startswith("folder") else model / INDEX))


def test_a_lone_shard_is_refused_by_naming_the_rest(load, model, tmp_path):
    (tmp_path / "link").symlink_to(model / SHARDS[1])
    (model / INDEX).unlink()
    for path in (model / SHARDS[1], tmp_path / "link"):
        with pytest.raises(optstate.InvalidArgument, match=f"{SHARDS[0]}, {SHARDS[2]}; import the folder"):
            load(path)
    with pytest.raises(optstate.InvalidArgument, match=r"are in late\.safetensors"):
        load(save_model(tmp_path / "other", ["early.safetensors", "late.safetensors"]) / "early.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: (model / SHARDS[2]).unlink(), f"lacks {SHARDS[2]}"),
        (lambda model: os.truncate(model / SHARDS[0], 5000), "copied whole"),
        (lambda model: save_file(WEIGHTS, model / SHARDS[0]), "is in both"),
        (lambda model: save_file(WEIGHTS, model / "model.safetensors"), "more than one model"),
        (lambda model: rewrite_index(model, lambda homes: {**homes, "head": SHARDS[0]}), '"head"'),
        (lambda model: rewrite_index(model, lambda homes: {"layer0.weight": SHARDS[0]}), "only part"),
        (lambda model: rewrite_index(model, lambda homes: {**homes, "x": "../x.safetensors"}), "not in its folder"),
    ],
)
def test_a_model_that_does_not_add_up_is_refused(client, name, model, spoil, message):
    spoil(model)
    with pytest.raises(optstate.InvalidArgument, match=message):
        client.import_file(name, model, rule="sgd", velocity="zero", lr=1)
    assert not client.sessions(name)


def test_a_run_can_begin_with_an_import(model, tmp_path):
    def run(data, **options):
        command = [_binary.PATH, "import", "run", "--rule=sgd", "--zero-velocity", "--lr=1", "--data", data]
        return subprocess.run([*command, "-" if options else model], capture_output=True, text=True, **options)

    (tmp_path / "empty").mkdir()
    for data in (tmp_path / "new" / "runs", tmp_path / "empty"):
        assert run(data).returncode == 0
        with optstate.local(data) as client:
            assert_whole(client.open("run").parameters)
    assert "not a data directory" in run(model).stderr
    if sys.platform == "linux":
        with open(model / SHARDS[0]) as shard:
            assert "one shard" in run(tmp_path / "other", stdin=shard).stderr


KILLED_EXPORT = """
import os, pathlib, sys
from optstate import _files
if sys.argv[2:]:
    _files._create_nameless = lambda folder: None  # As on NFS.
with _files.appearing_whole(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without names")
def test_a_killed_export_leaves_nothing(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_EXPORT, tmp_path / "run.safetensors"]).returncode == -9
    assert not list(tmp_path.iterdir())


def test_an_export_removes_what_a_killed_one_had_to_leave(client, name, tmp_path, monkeypatch):
    s = client.create(name, {"w": 1.0}, rule="sgd", lr=1)
    command = [_binary.PATH, "export", name, tmp_path / "run", "--force", "--server", client.address]
    monkeypatch.setattr(_files, "_create_nameless", lambda folder: None)
    with _files.appearing_whole(tmp_path / "slow") as slow:
        slow.write(bytes(1 << 20))
        for export in (lambda: s.export(tmp_path / "run"), lambda: subprocess.run(command, check=True)):
            subprocess.run([sys.executable, "-c", KILLED_EXPORT, tmp_path / "killed", "named"])
            assert len(list(tmp_path.glob("*.partial"))) == 2
            export()
            assert len(list(tmp_path.glob("*.partial"))) == 1
    assert sorted(os.listdir(tmp_path)) == ["run", "slow"]
