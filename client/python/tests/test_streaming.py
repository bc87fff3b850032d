"""Streaming DiLoCo in PyTorch and JAX, against the paper's algorithm written out in NumPy."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from diloco_workers import PLAIN, push, scalar
from servers import interrupt_when, wait_until
from test_blocks import by_definition
from torch import nn

import optstate
import optstate.jax
import optstate.torch

SHAPES = {"p": (3, 50), "q": (140,), "r": (2, 2), "s": ()}
START = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
EVERY, ROUNDS = 7, 3
OUTER = {"lr": 0.5, "momentum": 0.5}


def moved(weights, worker, step):
    """An inner step. It depends on the weights, so a result that is mixed in at another step changes all later bits."""
    random = np.random.default_rng([ord(worker), step])
    return {
        name: np.float32(weights[name] * 0.875 + random.standard_normal(SHAPES[name], np.float32)) for name in SHAPES
    }


def on_paper(parts, overlap, mix, wire):
    """Returns the weights of workers a and b."""

    def rounded(values):
        return by_definition(np.ravel(values), wire)[1].reshape(np.shape(values)) if wire else values

    exact, held, local = dict(START), dict(START), {worker: dict(START) for worker in "ab"}
    velocity, residuals, landing = {}, {}, {}
    leaves_at = {(index + 1) * EVERY // len(parts) % EVERY: part for index, part in enumerate(parts)}
    for step in range(1, ROUNDS * EVERY + overlap + 1):
        local = {worker: moved(weights, worker, step) for worker, weights in local.items()}
        for name in leaves_at.get(step % EVERY, ()):
            total = 0.0
            for worker, weights in local.items():
                wanted = held[name] - weights[name] + residuals.get((worker, name), 0)
                residuals[worker, name] = wanted - rounded(wanted)
                total += np.float64(rounded(wanted))
            mean = np.float32(total / 2)
            velocity[name] = velocity.get(name, 0) * 0.5 + mean
            exact[name] = exact[name] - 0.5 * (mean + 0.5 * velocity[name])
            held[name] = held[name] + rounded(exact[name] - held[name]) if wire else exact[name]
            landing.setdefault(step + overlap, []).append(name)
        for name in landing.pop(step, ()):
            for weights in local.values():
                weights[name] = held[name] + (weights[name] - held[name]) * mix
    return local


class InTorch:
    def __init__(self, **options):
        self.model = nn.ParameterDict({name: torch.tensor(array) for name, array in START.items()})
        self.diloco = optstate.torch.DiLoCo(self.model, torch.optim.SGD(self.model.parameters()), **options)
        self.diloco.step()  # It checks that the weights are still the session's, which a first `take` would spoil.
        self.diloco.reload()

    def weights(self):
        return {name: parameter.detach().numpy().copy() for name, parameter in self.model.items()}

    def take(self, weights):
        self.model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        self.diloco.step()


class InJax:
    def __init__(self, **options):
        self.diloco = optstate.jax.DiLoCo(jax.tree.map(jnp.asarray, START), **options)
        self.tree = self.diloco.parameters

    def weights(self):
        return jax.device_get(self.tree)

    def take(self, weights):
        self.tree = self.diloco.step(jax.tree.map(jnp.asarray, weights))


def train(trainer, worker, after_step=lambda step: None):
    diloco, step = trainer.diloco, 0
    with diloco:
        while diloco.round < ROUNDS:
            assert diloco.round * EVERY + diloco.local_steps == step
            step += 1
            trainer.take(moved(trainer.weights(), worker, step))
            after_step(step)
    return trainer.weights()


def pair(client, session, kinds, **options):
    options = {"client": client, "session": session, "workers": 2, "every": EVERY, **OUTER, **options}
    return {worker: kind(worker=worker, **options) for worker, kind in zip("ab", kinds, strict=True)}


@pytest.mark.parametrize("kind", [InTorch, InJax])
@pytest.mark.parametrize(
    ("fragments", "overlap", "mix", "wire"),
    [(1, 0, 0, "int8"), (1, 6, 0.5, None), (3, 0, 0, None), (3, 1, 0.25, None), (2, 2, 0.5, "int4")],
)
def test_it_follows_the_paper(client, name, background, kind, fragments, overlap, mix, wire):
    team = pair(client, name, [kind, kind], fragments=fragments, overlap=overlap, mix=mix, wire=wire)
    pending = {worker: background(train, trainer, worker) for worker, trainer in team.items()}
    expected = on_paper(team["a"].diloco.session.fragments, overlap, mix, wire)
    for worker, future in pending.items():
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), future.result(), expected[worker])
    assert client.info(name).step == ROUNDS * fragments


def test_the_bits_depend_neither_on_timing_nor_on_a_server_killed_in_flight(server, direct, background):
    def run(session, a_pauses, b_pauses):
        team = pair(direct, session, [InTorch, InJax], fragments=2, overlap=2, wire="int4")
        pending = [background(train, team["a"], "a", a_pauses), background(train, team["b"], "b", b_pauses)]
        return [future.result() for future in pending], direct.open(session).digest()

    def until_answered(step):  # The first fragment of a round leaves after 3 steps, and the second after 7.
        wait_until(lambda: direct.info("early").step >= 2 * (step // EVERY) + (step % EVERY >= 3))

    restarted = threading.Event()

    def kill_in_flight(step):
        if step == EVERY + 3:
            wait_until(lambda: direct.info("killed").round.contributed == ["a"])
            server.restart()
            restarted.set()

    early = run("early", until_answered, until_answered)
    np.testing.assert_equal(run("killed", kill_in_flight, lambda step: step == EVERY + 2 and restarted.wait()), early)


def two_parts():
    return nn.ParameterDict({name: nn.Parameter(torch.tensor(0.0)) for name in "vw"})


def test_training_goes_on_while_a_fragment_waits_and_closing_lands_it(join, background):
    first, second = scalar(), scalar()
    a, b = (join(m, worker, workers=2, every=3, overlap=2, **PLAIN) for m, worker in ((first, "a"), (second, "b")))
    assert [push(first, a, 10) for _ in range(4)] == [-1, -2, -3, -4]
    a.extra, a.outer["lr"] = "set in flight", 0.5
    closing = background(a.close)
    assert [push(second, b, 30) for _ in range(5)] == [-3, -6, -9, -12, (-15 - 6) / 2]
    closing.result()
    assert (first["w"].item(), a.round, a.extra, a.outer["lr"]) == ((-4 - 6) / 2, 1, "set in flight", 0.5)


def test_an_exception_or_reload_does_not_wait_for_a_fragment(client, name, join):
    model = scalar()
    with pytest.raises(ZeroDivisionError), join(model, workers=2, every=2, overlap=1, **PLAIN) as opt:
        for ends in (opt.reload, lambda: 1 / 0):
            assert [push(model, opt, 10) for _ in range(2)] == [-1, -2]
            wait_until(lambda: client.info(name).round.contributed)
            ends()
            assert not client.info(name).round.contributed
    assert not client.info(name).round.contributed


def test_ctrl_c_leaves_a_fragment_in_flight(client, name, join):
    first, second = scalar(), scalar()
    a, b = (
        join(m, worker, workers=2, every=2, overlap=1, mix=0, **PLAIN) for m, worker in ((first, "a"), (second, "b"))
    )
    push(first, a, 10)
    push(first, a, 10)
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: first["w"].item() == -3 and a.local_steps == 3)
        push(first, a, 10)
    assert [push(second, b, 30) for _ in range(3)] == [-3, -6, -4]
    a.sync()
    assert (first["w"].item(), a.round, a.counted) == (-4, 1, True)


def test_sync_sends_the_rest_of_the_round(join):
    model = two_parts()
    opt = join(model, every=10, fragments=2, overlap=4, mix=0, **PLAIN)
    for _ in range(6):
        model["v"].grad = torch.tensor(10.0)
        push(model, opt, 10)
    opt.sync()
    assert (opt.round, opt.local_steps, sorted(map(float, opt.session.parameters.values()))) == (1, 0, [-6, -5])


def test_a_late_worker_takes_every_fragment_that_has_changed(join):
    fast, slow = two_parts(), two_parts()
    options = {"workers": 2, "quorum": 1, "every": 2, "fragments": 2, "wire": "int8", **PLAIN}
    a, b = join(fast, "a", **options), join(slow, "b", **options)
    for _ in range(3):
        fast["v"].grad = torch.tensor(10.0)
        push(fast, a, 10)
    push(slow, b, 1000)
    assert (b.counted, b.round, b.local_steps) == (False, 1, 1)
    assert {name: p.item() for name, p in slow.items()} == dict(a.session.parameters)


def test_a_jax_tree_keeps_its_types_and_averages_its_statistics(client, name, background):
    def tree(value):
        statistics = {"mean": jnp.float32(value)}
        return {"params": [jnp.full(2, value, jnp.bfloat16)], "batch_stats": statistics, "count": jnp.int32(value)}

    options = {"client": client, "session": name, "workers": 2, "every": 1, "lr": 0.5, "momentum": 0}
    a, b = optstate.jax.DiLoCo(tree(0), worker="a", **options), optstate.jax.DiLoCo(tree(9), worker="b", **options)
    with pytest.raises(optstate.ResumeMismatch, match=r"diloco\.parameters"):
        b.step(tree(10))
    assert jax.tree.leaves(a.parameters["params"])[0].tolist() == b.parameters["params"][0].tolist() == [0, 0]
    with pytest.raises(optstate.InvalidArgument, match="tree"):
        b.sync({"params": tree(1)["params"]})
    pending = background(a.step, tree(2))
    for result in (b.step(tree(6)), pending.result()):
        assert jax.tree.map(lambda leaf: (leaf.dtype.name, leaf.tolist()), result) == {
            "params": [("bfloat16", [2, 2])],
            "batch_stats": {"mean": ("float32", 4)},
            "count": ("int32", 6),
        }
