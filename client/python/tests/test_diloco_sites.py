"""DiLoCo across sites that differ, fail and are steered."""

import subprocess
from types import SimpleNamespace

import pytest
import torch
from diloco_workers import PLAIN, joiner, push, scalar
from models import network
from servers import wait_until
from test_access import command, serve, tokens  # noqa: F401

import optstate
from optstate._diloco import replica


def test_all_workers_end_although_a_quorum_has_left(join, background):
    def train(model, opt):
        with opt:
            while opt.round < 20:
                push(model, opt, 1)
        return opt.round

    models = {worker: scalar() for worker in "abc"}
    team = [(model, join(model, w, workers=3, quorum=2, max_staleness=1, every=1)) for w, model in models.items()]
    assert min(future.result(timeout=60) for future in [background(train, *member) for member in team]) >= 20


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"every": 5}, "every=5, not every=4"),
        ({"every": None, "seconds": 60}, "seconds=60.0, not every=4"),
        ({"overlap": 1}, "overlap=1, not 0"),
        ({"mix": 0.25}, "mix=0.25"),
        ({"fragments": 2}, "fragments=2"),
        ({"workers": 2}, "workers"),
        ({"outlier": 5}, "outlier"),
        ({"wire": "int8"}, "wire"),
    ],
)
def test_a_worker_with_other_settings_is_refused_and_displaces_nobody(join, changes, words):
    opt = join(network(), every=4)
    with pytest.raises(optstate.ResumeMismatch, match=words):
        join(network(), **{"every": 4} | changes)
    opt.sync()
    assert opt.counted


def test_override_changes_what_workers_are_held_to(join):
    join(network(), every=4)
    join(network(), every=5, override=True)
    join(network(), every=5)
    join(network(), every=None)
    with pytest.raises(optstate.ResumeMismatch, match="every=4, not every=5"):
        join(network(), every=4)


def test_frozen_layers_that_differ_are_refused_by_name(join):
    def tuned(worker, seed=0, frozen=0, in_optimizer=False, **options):
        model = network(seed)
        if frozen is not None:
            model[frozen].requires_grad_(False)
        inner = torch.optim.SGD([p for p in model.parameters() if in_optimizer or p.requires_grad])
        return join(model, worker, inner, **options)

    tuned("a")
    tuned("b")
    with pytest.raises(optstate.ResumeMismatch, match=r"other values in the frozen '0\.bias', '0\.weight'"):
        tuned("b", seed=1)
    with pytest.raises(optstate.ResumeMismatch, match=r"[02]\.(bias|weight)"):
        tuned("b", frozen=2)
    other = {"in_optimizer": True, "session": tuned("a").session.name + "-other"}
    tuned("a", **other)
    with pytest.raises(optstate.ResumeMismatch, match=r"has not frozen '0\.bias'"):
        tuned("b", frozen=None, **other)


def test_the_worker_with_another_outer_rate_gets_the_error_though_it_comes_first(join, background):
    healthy, odd = scalar(), scalar()
    a, b = (join(model, worker, workers=2, every=1, **PLAIN) for model, worker in ((healthy, "a"), (odd, "b")))
    b.outer["lr"] = 50
    refused = background(push, odd, b, 30)
    wait_until(lambda: a.session.info().round.contributed)
    pending = background(push, healthy, a, 10)
    with pytest.raises(optstate.InvalidArgument, match="lr"):
        refused.result()
    b.outer["lr"] = 1
    b.sync()
    assert pending.result() == -2


@pytest.mark.parametrize("bad_round", [0, 2])
def test_an_update_a_million_times_too_large_is_left_out_and_named(join, background, caplog, bad_round):
    models = {worker: scalar() for worker in "abc"}
    team = {worker: join(model, worker, workers=3, every=1, **PLAIN) for worker, model in models.items()}
    for round in range(bad_round + 1):
        gradients = {"a": 10, "b": 10, "c": 1e7 if round == bad_round else 10}
        pending = [background(push, models[worker], opt, gradients[worker]) for worker, opt in team.items()]
        assert [future.result() for future in pending] == [-1 - round] * 3
    assert [opt.counted for opt in team.values()] == [True, True, False]
    assert f'worker "c" for step {bad_round} did not count' in caplog.text
    assert [(c.worker, c.outcome) for c in team["a"].session.history()[-1].contributions][2:] == [("c", "outlier")]


def test_running_workers_follow_a_rewind(client, name, join, background):
    first, second = scalar(), scalar()
    a, b = (join(model, worker, workers=2, every=1, **PLAIN) for model, worker in ((first, "a"), (second, "b")))

    def round(gradient):
        pending = background(push, first, a, gradient)
        return push(second, b, gradient), pending.result()

    round(10)
    round(10)
    waiting = background(push, first, a, 500)
    wait_until(lambda: client.info(name).round.contributed)
    client.open(name).rewind(step=1)
    assert (waiting.result(), push(second, b, 500), a.round, b.round, a.counted) == (-1, -1, 1, 1, False)
    assert round(30) == (-4, -4)


def test_the_same_script_goes_on_in_a_fork_with_its_rate(client, name, join):
    model = scalar()
    push(model, join(model, every=1, **PLAIN), 10)
    fork = [optstate._binary.PATH, "--server", client.address, "fork", name, name + "-gentle", "--lr", "0.25"]
    subprocess.run(fork, check=True, capture_output=True)
    opt = join(model := scalar(), every=1, session=name + "-gentle", **PLAIN)
    assert (opt.outer["lr"], push(model, opt, 40), push(model, opt, 40)) == (0.25, -2, -3)


def test_workers_that_go_by_the_clock_count_by_their_steps(join, background, monkeypatch):
    now = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(replica, "time", now)
    fast, slow = scalar(), scalar()
    options = {"workers": None, "quorum": 2, "every": None, "seconds": 60, **PLAIN}
    a, b = join(fast, "a", **options), join(slow, "b", **options)
    for round in range(2):
        now.monotonic = lambda round=round: 60.0 * round + 59
        push(fast, a, 10)
        push(fast, a, 10)
        assert (a.round, a.local_steps) == (round, 2)
        now.monotonic = lambda round=round: 60.0 * round + 60
        pending = background(push, fast, a, 10)
        assert push(slow, b, 10) == pending.result() == -(3 * 3 + 1 * 1) / 4 * (round + 1)
    assert [(c.weight, c.inner_steps) for c in a.session.history()[-1].contributions] == [(3, 3), (1, 1)]


def test_a_round_below_its_quorum_leaves_the_model_ready_for_another_try(join):
    model = scalar()
    opt = join(model, workers=None, quorum=2, wait_for=0.1, every=1, **PLAIN)
    with pytest.raises(optstate.BelowQuorum):
        push(model, opt, 10)
    opt.session.configure(quorum=1)
    assert (push(model, opt, 10), opt.round) == (-2, 1)


def test_a_contributor_trains_in_a_session_that_another_made(serve, tokens):  # noqa: F811
    owner, site = (
        command("token", "create", who, "--role", role, "--tokens", tokens)
        for who, role in (("owner", "worker"), ("site", "contributor"))
    )
    address = serve("--tokens", tokens)
    with optstate.connect(address, token=owner) as first, optstate.connect(address, token=site) as second:
        joiner(first, "run")(scalar(), "owner", every=1, **PLAIN).close()
        model = scalar()
        assert push(model, joiner(second, "run")(model, "site", every=1, **PLAIN), 10) == -1
        with pytest.raises(optstate.Forbidden):
            joiner(second, "run")(model, "owner", every=1, **PLAIN)
