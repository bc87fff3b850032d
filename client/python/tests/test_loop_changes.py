"""Changing a run: what the user means takes effect and lasts, and the rest is refused without a trace."""

import subprocess
from contextlib import suppress

import pytest
import torch
import transformers
from scripts import ROWS, WAYS, Killed, Stock, network, quick_searches, run, shuffled, train  # noqa: F401
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

import optstate
from optstate import _binary

both = pytest.mark.parametrize("kind", WAYS)

# Each is a function of the optimizer and a length.
SCHEDULES = {
    "LambdaLR": lambda o, n: schedulers.LambdaLR(o, lambda k: 0.95**k * (1 - k / (2 * n))),
    "MultiplicativeLR": lambda o, n: schedulers.MultiplicativeLR(o, lambda k: 1 - 1 / n),
    "StepLR": lambda o, n: schedulers.StepLR(o, n // 5, 0.5),
    "MultiStepLR": lambda o, n: schedulers.MultiStepLR(o, [2, n // 2]),
    "ConstantLR": lambda o, n: schedulers.ConstantLR(o, 0.3, n // 2),
    "LinearLR": lambda o, n: schedulers.LinearLR(o, 0.3, total_iters=n),
    "ExponentialLR": lambda o, n: schedulers.ExponentialLR(o, 1 - 1 / n),
    "PolynomialLR": lambda o, n: schedulers.PolynomialLR(o, n, 2),
    "CosineAnnealingLR": lambda o, n: schedulers.CosineAnnealingLR(o, n, 1e-3),
    "CosineAnnealingWarmRestarts": lambda o, n: schedulers.CosineAnnealingWarmRestarts(o, n // 4, 2),
    "CyclicLR": lambda o, n: schedulers.CyclicLR(o, o.defaults["lr"], 2 * o.defaults["lr"], n // 4),
    "OneCycleLR": lambda o, n: schedulers.OneCycleLR(o, o.defaults["lr"], n),
    "SequentialLR": lambda o, n: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.3, total_iters=2), schedulers.CosineAnnealingLR(o, n)], [2]
    ),
    "ChainedScheduler": lambda o, n: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.3, 2), schedulers.PolynomialLR(o, n)]
    ),
    "ReduceLROnPlateau": lambda o, n: schedulers.ReduceLROnPlateau(o, factor=0.5, patience=1, threshold=1 / n),
}
_EXTRAS = {
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 8},
}
_WITHOUT_LENGTH = {"constant", "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau", "greedy"}
for _kind in transformers.SchedulerType:
    SCHEDULES[_kind.value] = lambda o, n, kind=_kind.value: transformers.get_scheduler(kind, o, 2, n, _EXTRAS.get(kind))


def rates(way, steps, lr=0.1, schedule=None, length=12, before=None, loop="steps", **options):
    """Returns the rate of each step that the script takes."""
    model, seen = network(), {}
    optimizer = way.sgd(model, lr=lr, **options)
    scheduler = schedule and SCHEDULES[schedule](optimizer, length)
    kept = way.keep(optimizer, model=model, scheduler=scheduler)
    if before:
        before(kept, optimizer.param_groups[0])
    for step in kept.steps(steps) if loop == "steps" else range(kept.step_count, steps):
        seen[step] = optimizer.param_groups[0]["lr"]
        train(model, optimizer, ROWS)
        way.may_die(step)
        if scheduler:
            scheduler.step(*[1.0] * hasattr(scheduler, "patience"))
        elif step == 6:
            optimizer.param_groups[0]["lr"] /= 2
        if loop == "own":
            kept.commit()
    return seen


def stock_rates(start, stop, **arguments):
    return {step: rate for step, rate in run(rates, Stock(), steps=stop, **arguments).items() if step >= start}


def unchanged(client, name):
    info = client.info(name)
    return info.step, info.timeline, info.updated, info.groups, info.checkpoints


@both
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_new_rate_or_length_goes_on_from_the_schedules_position(client, name, kind, schedule):
    def resume(steps, session=name, override=False, **arguments):
        return run(rates, kind(client, session, override=override), steps=steps, schedule=schedule, **arguments)

    def expect(start, stop, **arguments):
        expected = stock_rates(start, stop, schedule=schedule, **arguments)
        is_absolute = schedule in ("polynomial", "greedy")  # These have floors that do not scale with the rate.
        return pytest.approx(expected, rel=1e-4 if is_absolute else 1e-12)

    resume(4)
    with pytest.raises(optstate.ResumeMismatch, match=r"(lr was 0\.1, not 0\.01|of scheduler).*override=True"):
        resume(6, lr=0.01)
    client.open(name).fork(name + "-fork", lr=0.01)
    assert resume(6, name + "-fork") | resume(8, name + "-fork", override=True) == expect(4, 8, lr=0.01)
    assert resume(6, lr=0.01, override=True) | resume(7, lr=0.01) == expect(4, 7, lr=0.01)
    if schedule not in _WITHOUT_LENGTH:
        with pytest.raises(optstate.ResumeMismatch, match=r"scheduler.*override=True"):
            resume(9, lr=0.01, length=20)
        longer = resume(9, lr=0.01, length=20, override=True) | resume(11, lr=0.01, length=20)
        assert longer == expect(7, 11, lr=0.01, length=20)


@both
@pytest.mark.parametrize("schedule", ["LambdaLR", "StepLR", "OneCycleLR", "ReduceLROnPlateau", "linear", None])
@pytest.mark.parametrize("loop", ["steps", "own"])
def test_a_rate_set_after_a_reload_takes_effect_and_the_schedule_goes_on_from_it(client, name, kind, schedule, loop):
    def lower(kept, group):
        kept.reload(step=4)
        group["lr"] = 0.01

    arguments = {"schedule": schedule, "loop": loop}
    run(rates, kind(client, name), steps=6, **arguments)
    seen = run(rates, kind(client, name), steps=6, before=lower, **arguments)
    seen |= run(rates, kind(client, name), steps=9, **arguments)
    stock = stock_rates(4, 9, **arguments)
    assert seen == pytest.approx({step: rate * 0.01 / stock[4] for step, rate in stock.items()}, rel=1e-12)
    assert seen[4] == 0.01


@both
@pytest.mark.parametrize("loop", ["steps", "own"])
@pytest.mark.parametrize("line", ["=", "*=", "= the same"])
def test_a_line_before_the_loop_takes_effect_once(client, name, kind, loop, line):
    def edit(_, group):
        group["lr"] = {"=": 0.01, "*=": group["lr"] * 0.1, "= the same": 0.1}[line]

    run(rates, kind(client, name), steps=4, loop=loop)
    seen = {}
    for steps in (5, 6, 8, 9):
        seen |= run(rates, kind(client, name), steps=steps, before=edit, loop=loop)
    seen |= run(rates, kind(client, name), steps=10, loop=loop)
    rate = 0.1 if line == "= the same" else 0.01
    assert list(seen.values()) == pytest.approx([rate] * 3 + [rate / 2] * 3)
    assert run(rates, kind(client, name), steps=11, loop=loop, before=lambda _, g: g.update(lr=0.5)) == {10: 0.5}


@both
@pytest.mark.parametrize("schedule", ["LambdaLR", None])
def test_a_rate_set_before_attach_takes_effect_once(client, name, kind, schedule):
    class Editing(kind):
        def keep(self, optimizer, **objects):
            optimizer.param_groups[0]["lr"] = 0.01
            return super().keep(optimizer, **objects)

    run(rates, kind(client, name), steps=4, schedule=schedule)
    seen = {}
    for steps in (5, 8, 9):
        seen |= run(rates, Editing(client, name), steps=steps, schedule=schedule)
    stock = stock_rates(4, 9, schedule=schedule)
    assert seen == pytest.approx({step: rate * 0.01 / stock[4] for step, rate in stock.items()})


@both
def test_a_fork_from_the_command_line_trains_at_its_rate_after_a_kill(client, name, kind):
    with pytest.raises(Killed):
        run(rates, kind(client, name, {(5,): 1}), steps=9)
    command = [_binary.PATH, "fork", name, name + "-gentler", "--step", "3", "--lr", "0.01", "--server", client.address]
    subprocess.run(command, check=True, capture_output=True)
    with suppress(Killed):
        run(rates, kind(client, name + "-gentler", {(3,): 1}), steps=9)
    assert run(rates, kind(client, name + "-gentler"), steps=5) == {3: 0.01, 4: 0.01}
    assert run(rates, kind(client, name + "-gentler", override=True), steps=6, momentum=0.5) == {5: 0.01}
    assert run(rates, kind(client, name + "-gentler"), steps=7, lr=0.01, momentum=0.5) == {6: 0.01}


@both
@pytest.mark.parametrize("fault", ["data", "tensor", "object"])
def test_an_override_that_fails_a_later_check_changes_nothing(client, name, kind, fault):
    def script(way, lr=0.1, fault=None):
        model = network(nn.BatchNorm1d(6, track_running_stats=fault != "tensor"))
        optimizer = way.sgd(model, lr=lr)
        loop = way.keep(optimizer, model=model, totals=None if fault == "object" else {})
        for _ in loop.epochs(1):
            for batch in loop.batches(shuffled(ROWS + (fault == "data"))):
                train(model, optimizer, batch)
                way.may_die(loop.batch)

    with pytest.raises(Killed):
        run(script, kind(client, name, {(2,): 1}))
    before = unchanged(client, name)
    with pytest.raises(
        optstate.Error, match={"data": "verify=False", "tensor": "running_mean", "object": "totals"}[fault]
    ):
        run(script, kind(client, name, override=True), lr=0.01, fault=fault)
    assert unchanged(client, name) == before


def test_an_override_without_a_loop_changes_nothing_until_it_steps(make, client, name):
    model = network()
    train(model, make(model), ROWS)
    before = unchanged(client, name)
    optimizer = make(model, resume=True, lr=0.5, override=True)
    assert unchanged(client, name) == before
    train(model, optimizer, ROWS)
    assert make(model, resume=True, lr=0.5).param_groups[0]["lr"] == 0.5


@both
@pytest.mark.parametrize("stop", [3, 5])
def test_another_batch_size_goes_on_from_the_same_sample(client, name, kind, stop):
    def script(way, size, steps):
        model, seen = network(), []
        optimizer = way.sgd(model)
        loader = DataLoader(range(20), size, shuffle=True, generator=torch.Generator().manual_seed(0))
        for indices in way.keep(optimizer, model=model).cycle(loader, steps=steps):
            train(model, optimizer, ROWS)
            seen += indices.tolist()
        return seen

    seen = run(script, kind(client, name), size=4, steps=stop)
    with pytest.raises(optstate.ResumeMismatch, match="batch size was 4, not 5"):
        run(script, kind(client, name), size=5, steps=stop + 1)
    seen += run(script, kind(client, name, override=True), size=5, steps=stop + 1)
    seen += run(script, kind(client, name), size=5, steps=stop + 4)
    assert seen[:20] == run(script, Stock(), size=4, steps=5)
    assert len(seen[20:]) == len(set(seen[20:])) >= 10


@both
def test_another_batch_size_after_an_epoch_is_refused_unless_the_script_grows_it(client, name, kind):
    def script(way, epochs, size=None):
        model = network()
        optimizer = way.sgd(model)
        loop, loader = way.keep(optimizer, model=model), size and shuffled(size=size)
        for epoch in loop.epochs(epochs):
            for batch in loop.batches(loader or shuffled(size=4 + 2 * epoch)):
                train(model, optimizer, batch)
        return loop.step_count

    run(script, kind(client, name), epochs=1, size=4)
    with pytest.raises(optstate.ResumeMismatch, match="batch size was 4, not 6"):
        run(script, kind(client, name), epochs=2, size=6)
    assert run(script, kind(client, name, override=True), epochs=2, size=6) == 5
    assert [run(script, kind(client, name + "-growing"), epochs=epochs) for epochs in (1, 2)] == [3, 5]


@both
def test_an_override_takes_a_new_head_and_keeps_the_rest(client, name, kind):
    def script(way, width, steps):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, width))
        optimizer = way.sgd(model)
        loop = way.keep(optimizer, model=model)
        for _ in loop.steps(steps):
            train(model, optimizer, ROWS)
        return model.state_dict(), optimizer.state[model[0].weight]["momentum_buffer"].clone()

    weights, momentum = run(script, kind(client, name), width=1, steps=2)
    with pytest.raises(optstate.ResumeMismatch, match=r"2\.weight"):
        run(script, kind(client, name), width=3, steps=2)
    kept, kept_momentum = run(script, kind(client, name, override=True), width=3, steps=2)
    assert all(kept[key].equal(weights[key]) for key in weights if key[0] != "2") and kept_momentum.equal(momentum)
    assert run(script, kind(client, name), width=3, steps=3)[0]["1.num_batches_tracked"] == 3


def test_a_rate_of_two_elements_is_refused_as_pytorch_does(make):
    with pytest.raises(ValueError, match="Tensor lr must be 1-element"):
        make(network(), lr=torch.tensor([0.1, 0.2]))
