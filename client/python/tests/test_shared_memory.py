"""Large steps over a Unix socket, against the same steps over TCP."""

import gc
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from servers import wait_until

import optstate

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="other systems use the stream"),
    pytest.mark.filterwarnings("ignore:os.fork.*JAX"),
]

RNG = np.random.default_rng(0)
TENSORS = {
    "large": RNG.standard_normal(3_000_001, np.float32),
    "double": RNG.standard_normal((301, 7)).T,
    "reordered": RNG.standard_normal((150, 3, 3, 128), np.float32).transpose(0, 3, 1, 2),
    "empty": np.zeros(0, np.float32),
    **{f"small.{i}": RNG.standard_normal(i, np.float32) for i in range(1, 300)},
}


@pytest.fixture
def local(tmp_path):
    with optstate.local(tmp_path) as client:
        yield client


def regions():
    return Path("/proc/self/maps").read_text().count("memfd:optstate")


def assert_alike(first, second):
    assert first.digest() == second.digest()
    for view in ("parameters", "probe"):
        for key, array in getattr(second, view).items():
            assert_array_equal(getattr(first, view)[key], array, strict=True)


@pytest.mark.parametrize(
    ("rule", "wire"), [("sgd", None), ("nesterov", None), ("sgd", ("bfloat16", None)), ("sgd", "float16")]
)
def test_steps_give_the_same_bits(local, client, name, rule, wire):
    gc.collect()
    before = regions()
    near, far = (c.create(name, TENSORS, rule=rule, lr=0.1, momentum=0.9, wire=wire) for c in (local, client))
    for session in (near, far):
        session.step(TENSORS)
        session.step({"double": TENSORS["double"]})
        session.amend(parameters={"large": TENSORS["large"]})
        with pytest.raises(optstate.NotFinite):
            session.step(TENSORS | {"small.1": [np.nan]})
        session.step(TENSORS)
    assert_alike(near, far)
    assert regions() > before
    client.delete(name)


def test_a_round_a_late_worker_and_a_killed_server(local, client, name, background):
    alone = client.create(name, TENSORS, rule="sgd", lr=0.1)
    alone.step(TENSORS)
    local.create(name, TENSORS, rule="sgd", lr=0.1, workers=3, quorum=2)
    a, b, late = (local.open(name, worker=worker) for worker in "abc")
    pending = background(a.step, TENSORS)
    wait_until(lambda: local.info(name).round.contributed)
    os.kill(local._connection.server.pid, signal.SIGKILL)
    b.step(TENSORS)
    assert pending.result().step == 1
    assert late.step(TENSORS).late
    for worker in (a, b, late):
        assert_alike(worker, alone)
    client.delete(name)


def test_closing_unmaps_and_a_forked_child_has_no_mapping(local):
    session = local.create("run", TENSORS, rule="sgd")
    session.step(TENSORS)
    gc.collect()
    mapped = regions()
    if not (child := os.fork()):
        os._exit(regions())
    assert os.waitpid(child, 0)[1] == 0
    session.close()
    assert regions() == mapped - 1
