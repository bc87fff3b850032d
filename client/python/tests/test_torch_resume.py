"""resume=True. A crash here is an exception, after which the script runs again from nothing."""

import random
from contextlib import suppress

import numpy as np
import pytest
import torch
from models import assert_same, network, reference, train
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

import optstate


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_resume_around_a_drop_in_the_rate(make, stop):
    def run(model, optimizer, steps):
        for step in steps:
            if step == 3:
                optimizer.param_groups[0]["lr"] = 0.01
            train(model, optimizer, [step])
        return model

    first, second, expected = network(), network(seed=1), network()
    run(first, make(first, resume=True), range(stop))
    optimizer = make(second, resume=True)
    assert_same(run(second, optimizer, range(optimizer.step_count, 6)), run(expected, reference(expected), range(6)))


def test_adam_with_two_groups_one_added_later(make, name):
    def run(seed, session, total):
        model = network(seed)
        optimizer = make(model[0].named_parameters("a"), "Adam", betas=(0.5, 0.7), session=session, resume=True)
        optimizer.add_param_group({"params": model[2].named_parameters("b"), "betas": (0.8, 0.9), "lr": 0.01})
        return train(model, optimizer, range(optimizer.step_count, total))

    run(0, name, 3)
    assert_same(run(1, name, 6), run(0, name + "-whole", 6))
    model = network()
    with pytest.raises(optstate.ResumeMismatch, match="add_param_group"):
        train(model, make(model[0].named_parameters("a"), "Adam", betas=(0.5, 0.7), resume=True), [0])


def test_state_follows_names(make):
    first, second, expected = network(), network(seed=1), network()
    train(first, make(first), range(2))
    wrapped = [("module._orig_mod." + name, parameter) for name, parameter in second.named_parameters()][::-1]
    assert_same(train(second, make(wrapped, resume=True), [2]), train(expected, reference(expected), range(3)))
    with pytest.raises(optstate.SessionExists, match="resume"):
        make(second)
    with pytest.raises(optstate.ResumeMismatch, match=r"[02]\.(weight|bias)"):
        make(second.named_parameters(prefix="net"), resume=True)
    second[2] = nn.Linear(4, 3)
    with pytest.raises(optstate.ResumeMismatch, match=r"2\.(weight|bias)"):
        make(second, resume=True)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_tied_weights_are_one_tensor(make):
    def tied(seed):
        model = network(seed)
        model[2].weight = model[0].weight
        return model

    first, second, expected = tied(0), tied(1), tied(0)
    train(first, make(first.named_parameters(remove_duplicate=False)), range(2))
    optimizer = make(second, resume=True)
    assert_same(train(second, optimizer, [2]), train(expected, reference(expected), range(3)))
    assert second[2].weight is second[0].weight
    assert list(optimizer.session.parameters) == ["0.weight", "0.bias", "2.bias"]


@pytest.mark.parametrize("kind", ["SGD", "Nesterov"])
def test_a_bfloat16_model_keeps_its_masters(make, name, kind):
    first, second, expected = (network(seed, torch.bfloat16) for seed in (0, 1, 0))
    train(first, make(first, kind), range(3))
    resumed, whole = make(second, kind, resume=True), make(expected, kind, session=name + "-whole")
    assert_same(train(second, resumed, range(3, 6)), train(expected, whole, range(6)))
    assert resumed.session.digest() == whole.session.digest()


def test_a_scheduler_that_would_start_over_is_refused(make):
    model = network()
    optimizer = make(model, resume=True)
    lr_scheduler.StepLR(optimizer, 3)
    with pytest.warns(UserWarning, match="attach"):
        train(model, optimizer, range(2))
    optimizer = make(model, resume=True)
    lr_scheduler.StepLR(optimizer, 3)
    with pytest.raises(optstate.ResumeMismatch, match="attach"):
        optimizer.step()


class Crash(Exception):
    pass


class Noisy(Dataset):
    """Draws from every global generator, as augmentation does."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full((4,), index / 6) + torch.randn(4) + random.random() + np.random.rand()


SCHEDULERS = {
    "one cycle": ("step", lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=10)),
    "warm-up": ("step", lambda o: lr_scheduler.LinearLR(o, 0.1, total_iters=6)),
    "milestones": ("epoch", lambda o: lr_scheduler.MultiStepLR(o, [1, 2])),
    "plateau": ("loss", lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.9)),
    "sequence": (
        "step",
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [4]),
    ),
}


def script(make, seed, crash_at=None, schedule="one cycle", loader=None, accumulate=1, own_count=False):
    """Trains with our optimizer or, without `make`, with PyTorch's. `crash_at` counts the places where it can crash."""
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = make(model, resume=True) if make else reference(model)
    period, build = SCHEDULERS[schedule]
    scheduler, scaler, totals = build(optimizer), torch.amp.GradScaler("cpu", growth_interval=2), {"loss": 0.0}
    loader = loader(seed) if loader else DataLoader(Noisy(), 4, shuffle=True)
    countdown = iter(range(crash_at) if crash_at is not None else range(1000))

    def may_crash():
        if next(countdown, None) is None:
            raise Crash

    if make:
        optimizer.attach(model, scheduler, scaler, totals=totals, average=average)
    for _ in range(3) if not make else range(optimizer.epoch, 3) if own_count else optimizer.epochs(3):
        totals["loss"] = 0.0
        noise = 0 if own_count else torch.rand(())
        for index, batch in enumerate(optimizer.batches(loader) if make else loader, optimizer.batch if make else 0):
            loss = (model(batch) - noise).square().mean()
            scaler.scale(loss * (torch.inf if random.random() < 0.2 else 1)).backward()
            totals["loss"] += loss.item()
            if (index + 1) % accumulate == 0:
                scaler.step(optimizer)
                may_crash()
                scaler.update()
                optimizer.zero_grad()
                model[0].weight.data.clamp_(-0.4, 0.4)
                average.update_parameters(model)
                if period == "step":
                    scheduler.step()
        if period != "step":
            scheduler.step(*[totals["loss"]] * (period == "loss"))
        may_crash()
    return [model.state_dict(), average.state_dict(), optimizer.param_groups[0]["lr"], scaler.get_scale(), totals]


def crash_everywhere(make, **options):
    """Runs the script again after a crash at nearly every place, and returns the result of the run that ends."""
    with pytest.raises(Crash):
        script(make, 0, 0, **options)
    for seed in range(1, 30):
        with suppress(Crash):
            return script(make, seed, 2 if options.get("accumulate") else 1, **options)
    raise AssertionError("the script makes no progress")


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step", "ignore:os.fork.*JAX")
@pytest.mark.parametrize(
    "options",
    [
        *({"schedule": schedule} for schedule in SCHEDULERS),
        {"schedule": "milestones", "own_count": True},
        {"accumulate": 2},
        {"loader": lambda seed: DataLoader(Noisy(), 4, True, generator=torch.Generator().manual_seed(0))},
        {"loader": lambda seed: DataLoader(Noisy(), 4, True, num_workers=2, multiprocessing_context="fork")},
    ],
    ids=[*SCHEDULERS, "own epoch count", "accumulation", "own generator", "forked workers"],
)
def test_a_script_that_keeps_crashing_ends_with_the_same_bits(make, options):
    assert_same(crash_everywhere(make, **options), script(None, 0, **options))


def test_a_step_beyond_the_last_commit_is_taken_again(make):
    def run(seed, total, crash=False):
        model, rng = network(seed), np.random.default_rng(seed)
        optimizer = make(model, resume=True)
        optimizer.attach(model, rng=rng)
        for step in range(optimizer.step_count, total):
            train(model, optimizer, [int(rng.integers(100))])
            if not crash or step < total - 1:
                optimizer.commit()
        return model, optimizer

    run(0, 3, crash=True)
    _, optimizer = run(1, 0)
    assert optimizer.step_count == optimizer.session.info().step == 2
    expected, rng = network(), np.random.default_rng(0)
    assert_same(run(2, 5)[0], train(expected, reference(expected), [int(rng.integers(100)) for _ in range(5)]))


def test_override_changes_the_rate_and_keeps_the_rest(make):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = make(model)
    optimizer.attach(model)
    train(model, optimizer, range(2))
    optimizer.commit()
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    train(model, optimizer, [2])
    with pytest.raises(optstate.ResumeMismatch, match="lr"):
        make(model, resume=True, lr=0.5)
    optimizer = make(model, resume=True, lr=0.5, override=True)
    optimizer.attach(model)
    assert_same(model, expected)
    assert (optimizer.step_count, optimizer.param_groups[0]["lr"]) == (2, 0.5)


def test_a_loader_that_cannot_be_reproduced_is_refused(make, name):
    optimizer = make(network(), session=name + "-other")
    for loader, message in [
        (DataLoader(Noisy(), num_workers=1, in_order=False), "in_order"),
        (enumerate([1]), "enumerate"),
    ]:
        with pytest.raises(optstate.Unsupported, match=message):
            optimizer.batches(loader)

    def unseeded(seed):
        return DataLoader(Noisy(), 4, sampler=np.random.default_rng(seed).permutation(12))

    with pytest.raises(Crash):
        script(make, 0, 1, loader=unseeded)
    with pytest.raises(optstate.Unsupported, match="DataLoader cannot be reproduced: batch 1 of epoch 0"):
        script(make, 1, loader=unseeded)


def test_a_script_that_counts_epochs_from_zero_again_is_refused(make):
    def run():
        model = network()
        optimizer = make(model, resume=True)
        for _ in range(2):
            for step in optimizer.batches(range(2)):
                train(model, optimizer, [step])

    run()
    with pytest.raises(optstate.ResumeMismatch, match="epochs"):
        run()


@pytest.mark.parametrize("commits", ["batches", "epochs"])
def test_a_loop_continues_from_where_it_is_rewound_to(make, commits):
    model, expected = network(), network()
    optimizer, visited = make(model), []
    for epoch in optimizer.epochs(3):
        for batch in optimizer.batches(range(2)) if commits == "batches" else range(2):
            visited.append(2 * epoch + batch)
            train(model, optimizer, visited[-1:])
        if len(visited) == 6:
            optimizer.reload(step=2)
    assert visited == [0, 1, 2, 3, 4, 5, 2, 3, 4, 5]
    assert_same(model, train(expected, reference(expected), range(6)))


def test_a_scheduler_that_was_not_yet_recorded_keeps_its_start(make):
    make(network()).attach()
    optimizer = make(network(), resume=True)
    optimizer.attach(scheduler=lr_scheduler.LinearLR(optimizer, 0.5))
    assert optimizer.param_groups[0]["lr"] == 0.05
