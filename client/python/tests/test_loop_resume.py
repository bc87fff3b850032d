"""Ways in which a resume goes wrong elsewhere. Each script is killed everywhere, under both kinds of loop."""

import copy
import itertools
import multiprocessing
import warnings

import numpy as np
import pytest
import torch
from recipes import Noisy, OwnNoise, hidden_noise
from scripts import (
    ROWS,
    WAYS,
    Killed,
    Saved,
    SavedRarely,
    Server,
    Stock,
    assert_same,
    check,
    network,
    quick_searches,  # noqa: F401
    run,
    shuffled,
    survive,
    train,
)
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import optstate

pytestmark = pytest.mark.filterwarnings("ignore:os.fork.*JAX", "ignore:'set_vital'")
both = pytest.mark.parametrize("kind", WAYS)


def fit(way, model, optimizer, loader=None, *, opening=None, after=None, epochs=3, **objects):
    loop, loader = way.keep(optimizer, **objects), shuffled(size=6) if loader is None else loader
    for epoch in loop.epochs(epochs):
        if opening:
            opening(epoch)
        for batch in loop.batches(loader):
            train(model, optimizer, batch)
            way.may_die(epoch, loop.batch)
            if after:
                after()
    return model


@both
def test_a_frozen_network_that_follows_the_first(client, name, kind):
    def script(way):
        student = network()
        model = nn.ModuleList([student, copy.deepcopy(student).requires_grad_(False)])

        def follow():
            for follower, leader in zip(model[1].parameters(), student.parameters(), strict=True):
                follower.data.lerp_(leader.data, 0.1)

        fit(way, student, way.sgd(student), after=follow, pair=model)
        return model

    check(script, kind, client, name)


@both
@pytest.mark.parametrize("owns", ["half", "a module of its own"])
def test_a_second_optimizer_that_is_not_attached(client, name, kind, owns):
    def script(way):
        model = network()
        first = way.sgd(model[0])
        second = torch.optim.Adam(model[-1].parameters(), 0.05)
        attached = {"net": model if owns == "half" else model[0]}
        return fit(way, model, first, after=second.step, **attached)

    check(script, kind, client, name)


@both
@pytest.mark.parametrize("change", ["unfreeze", "lower the rate", "clear the state", "add a group", "evaluate"])
def test_an_epochs_opening_counts_once_and_lasts(client, name, kind, change):
    def script(way):
        model = network(nn.BatchNorm1d(6))
        model[0].requires_grad_(change != "unfreeze")
        optimizer = way.sgd(list(model.named_parameters())[2 * (change == "add a group") :])

        def opening(epoch):
            if epoch == 2 and change == "add a group":
                optimizer.param_groups[1]["lr"] /= 2
            if epoch != 1:
                return
            model[0].requires_grad_(True)
            if change == "lower the rate":
                optimizer.param_groups[0]["lr"] *= 0.1
            elif change == "clear the state":
                optimizer.state.clear()
            elif change == "add a group":
                optimizer.add_param_group({"params": model[0].named_parameters("0"), "lr": 0.3})
            elif change == "evaluate":
                model[1].eval()

        return fit(way, model, optimizer, opening=opening, net=model)

    check(script, kind, client, name)


@both
def test_a_rate_that_is_a_tensor_is_still_followed(client, name, kind):
    def script(way):
        model, rate = network(), torch.tensor(0.125)
        return fit(way, model, way.sgd(model, lr=rate), after=lambda: rate.mul_(0.5))

    check(script, kind, client, name)


def stops_early(way, judges, limit=None):
    """Its patience runs out at the third judgement. `limit` is a time limit, in iterations or epochs."""
    model, patience, visited = network(), {"best": 1e9, "bad": 0, "loss": 0.0}, []
    optimizer = way.sgd(model)
    loop, loader = way.keep(optimizer, model=model, patience=patience), shuffled(size=6)

    def stops(where):
        if judges != where:
            return False
        if limit is not None:
            return len(visited) >= limit
        value = model[0].weight.sum().item() * 1e-9 + (patience["best"] < 1e9)
        patience.update(best=min(value, patience["best"]), bad=0 if value < patience["best"] else patience["bad"] + 1)
        return patience["bad"] >= 2

    for _ in loop.epochs(6):
        if stopped := stops("opening"):
            break
        for batch in loader if judges == "epoch without batches" else loop.batches(loader):
            if stopped := stops("before the step"):
                break
            train(model, optimizer, batch)
            patience["loss"] += batch.sum().item()
            visited.append(batch)
            if stopped := stops("iteration"):
                break
        if stopped or stops("closing") or stops("epoch without batches"):
            break
    loop.commit()
    way.may_die("after the commit")
    return [model, patience] if limit is None else [model, len(visited)]


PLACES = ["opening", "before the step", "iteration", "closing", "epoch without batches"]


@pytest.mark.parametrize("kind", [*WAYS, SavedRarely])
@pytest.mark.parametrize("judges", PLACES)
def test_a_run_that_stopped_early_stays_stopped(client, name, kind, judges):
    check(stops_early, kind, client, name, {("after the commit",): 2}, judges=judges)


@both
@pytest.mark.parametrize("judges", PLACES)
def test_a_run_that_stopped_for_the_time_goes_on_and_repeats_nothing(client, name, kind, judges):
    expected, total = run(stops_early, Stock(), judges=judges, limit=99)
    counts = [run(stops_early, kind(client, name), judges=judges, limit=limit)[1] for limit in (1, 1, 3)]
    model, count = run(stops_early, kind(client, name), judges=judges, limit=99)
    assert_same(model, expected)
    assert min(counts) > 0 and sum(counts) + count == total


@both
@pytest.mark.parametrize("made", ["once", "for each epoch"])
def test_a_data_sets_own_generator_is_kept(client, name, kind, made):
    def script(way):
        model, data = network(), OwnNoise()
        optimizer = way.sgd(model)
        loop, loader = way.keep(optimizer, model=model), shuffled(data) if made == "once" else None
        for epoch in loop.epochs(3):
            way.may_die(epoch)
            for batch in loop.batches(loader or shuffled(data)):
                train(model, optimizer, batch)
                way.may_die(epoch, loop.batch)
            if type(way) is not Stock:
                loop.log(epoch=epoch)  # The epoch's end then has a record of its own.
        return model

    check(script, kind, client, name)


@both
def test_a_generator_out_of_reach_is_named_even_in_an_epochs_first_batch(client, name, kind):
    def script(way):
        model = network()
        return fit(way, model, way.sgd(model), shuffled(Noisy(hidden_noise())))

    check(script, kind, client, name, [(0, 1), (0, 2)])  # The replay of the first epoch draws the same.
    with pytest.raises(optstate.Unsupported, match=r"batch 1 of epoch [12] .* attach any generator"):
        survive(script, kind, client, name + "-later", [(2, 1)])


@both
@pytest.mark.parametrize("loop", ["batches", "own"])
def test_an_attached_stateful_loader(client, name, kind, loop):
    def script(way):
        model, loader = network(), StatefulDataLoader(ROWS, 4, shuffle=True)
        optimizer = way.sgd(model)
        if loop == "batches":
            return fit(way, model, optimizer, loader, data=loader)
        own = way.keep(optimizer, data=loader)
        while own.step_count < 9:
            for batch in loader:
                train(model, optimizer, batch)
                way.may_die(own.step_count - (type(way) is Server))
                own.commit()
        return model

    check(script, kind, client, name)


@both
@pytest.mark.parametrize("noise", [False, True])
def test_persistent_workers(client, name, kind, noise):
    def script(way):
        model, options = network(), {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        loader = shuffled(Noisy(lambda: torch.randn(()) if noise else 0), 6, **options)
        validation = DataLoader(ROWS, 12, **options)
        try:
            return fit(way, model, way.sgd(model), loader, opening=lambda _: list(validation))
        finally:  # They would end with a real process. The garbage collector waits five seconds for each.
            loader._iterator = validation._iterator = None

    check(script, kind, client, name, [(1, 1), (2, 2)])


@both
def test_cycle_goes_on_within_a_pass_and_into_a_longer_run(client, name, kind):
    def script(way, steps=8):
        model = network()
        optimizer, count = way.sgd(model), {"steps": 0}
        for batch in way.keep(optimizer, count=count).cycle(shuffled(), steps=steps):
            train(model, optimizer, batch)
            count["steps"] += 1
            way.may_die(count["steps"])
        return model

    run(script, kind(client, name), steps=4)
    check(script, kind, client, name)


@both
@pytest.mark.parametrize("reads", ["next", "ahead", "for", "itertools.cycle"])
def test_an_iterator_of_the_scripts_own_is_refused_on_resume(client, name, kind, reads):
    def script(way):
        model, loader = network(), shuffled(size=3)
        optimizer = way.sgd(model)
        loop = way.keep(optimizer, model=model)
        batches = itertools.cycle(loader) if reads == "itertools.cycle" else iter(loader)
        if reads == "ahead":
            batches = (first for first, _ in itertools.pairwise(batches))
        for step in range(loop.step_count, 3):
            train(model, optimizer, next(batches))
            way.may_die(step)
            loop.commit()

    with warnings.catch_warnings(action="ignore"), pytest.raises(optstate.ResumeMismatch, match=r"cycle\(loader"):
        survive(script, kind, client, name, [(1 + (reads == "for"),)])


@both
def test_a_batch_fetched_ahead_of_the_loop_is_refused(client, name, kind):
    def script(way):
        model = network()
        optimizer = way.sgd(model)
        for batch, _ in itertools.pairwise(way.keep(optimizer, model=model).batches(shuffled(size=2))):
            train(model, optimizer, batch)

    with pytest.raises(optstate.Unsupported, match="fetches a batch ahead"):
        run(script, kind(client, name))


@both
def test_a_batch_that_is_skipped_or_paired_is_not_taken_for_one_fetched_ahead(client, name, kind):
    def script(way, pairs):
        model = network()
        optimizer = way.sgd(model)
        loop, loader = way.keep(optimizer, model=model), shuffled(size=2)
        for epoch in loop.epochs(2):
            batches = loop.batches(loader)
            for batch in map(torch.cat, zip(batches, batches, strict=True)) if pairs else batches:
                if loop.batch > 1:
                    train(model, optimizer, batch)
                    way.may_die(epoch, loop.batch)
        return model

    for pairs in (False, True):
        check(script, kind, client, f"{name}-{pairs}", [(0, 4), (1, 2), (1, 6)], pairs=pairs)


@both
def test_a_pruning_mask_is_restored_if_the_script_adds_it_again_and_else_named(client, name, kind):
    def script(way):
        model = network()
        opening = lambda epoch: epoch == 1 and prune.l1_unstructured(model[0], "weight", 0.5)  # noqa: E731
        return fit(way, model, way.sgd(model), opening=opening, net=model)

    check(script, kind, client, name, [(0, 2), (1, 1), (1, 2)])
    with pytest.raises(optstate.ResumeMismatch, match=r"'0\.weight_(mask|orig)'"):
        survive(script, kind, client, name + "-later", [(2, 2)])


@both
@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_resizes_its_buffers(client, name, kind):
    quantization = pytest.importorskip("torch.ao.quantization")

    def script(way):
        model = network()
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        model = quantization.prepare_qat(model)
        return fit(way, model, way.sgd(model), net=model, epochs=2)

    check(script, kind, client, name)


@both
def test_batch_norm_is_kept_without_attach(client, name, kind):
    def script(way):
        model = network(nn.BatchNorm1d(6))
        return fit(way, model, way.sgd(model))

    check(script, kind, client, name)


def test_batch_norm_is_kept_without_any_loop(client, name):
    def script(way):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        optimizer = way.sgd(model)
        for step in range(getattr(optimizer, "step_count", 0), 4):
            train(model, optimizer, ROWS[step:])
            way.may_die(step)
        return model

    check(script, Server, client, name)


@pytest.mark.parametrize("loop", ["batches", "commit", "none"])
def test_two_of_our_optimizers_in_one_loop_are_refused(client, name, loop):
    def script(way):
        model = network()
        first, second = way.sgd(model[0]), Server(client, name + "-second").sgd(model[-1])
        for step in first.batches(range(4)) if loop == "batches" else range(first.step_count, 4):
            train(model, first, ROWS)
            if loop == "commit":
                first.commit()
            way.may_die(step)
            second.step()
            if loop == "commit":
                second.commit()

    with pytest.raises(optstate.Unsupported, match="two optimizers"):
        survive(script, Server, client, name, [(1,)])


@both
def test_a_checkpoint_within_an_iteration_names_its_end(client, name, kind):
    def script(way, reloads):
        model, named = network(nn.BatchNorm1d(6)), None
        optimizer = way.sgd(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loop, loader = way.keep(optimizer, model=model, scheduler=scheduler), shuffled()
        for epoch in loop.epochs(3):
            for batch in loop.batches(loader):
                train(model, optimizer, batch)
                if reloads and (epoch, loop.batch) == (1, 2):
                    assert (loop.session if kind is Server else loop).checkpoint("best").step == 5
                    named = copy.deepcopy(model)
                scheduler.step()
        if reloads:
            loop.reload(checkpoint="best")
            assert_same(model, named)
            for _ in loop.epochs(3):
                for batch in loop.batches(loader):
                    train(model, optimizer, batch)
                    scheduler.step()
        return [model, loop.step_count]

    assert_same(run(script, kind(client, name), reloads=True), run(script, Stock(), reloads=False))


@both
def test_checkpoints_in_lines_that_run_again_are_made_once(client, name, kind):
    def script(way):
        model = network()
        optimizer = way.sgd(model)
        loop, loader = way.keep(optimizer, model=model), shuffled(size=6)
        mark = getattr(loop, "checkpoint", str)
        for epoch in loop.epochs(3):
            mark(f"before-{epoch}")
            for batch in loop.batches(loader):
                train(model, optimizer, batch)
                way.may_die(epoch, loop.batch)
            mark(f"after-{epoch}")
            way.may_die(epoch)
            if epoch == 1:
                mark("last")
                break
        mark("final")
        return model

    check(script, kind, client, name)
    steps = {checkpoint.name: checkpoint.step for checkpoint in client.info(name).checkpoints}
    assert steps == {"before-0": 0, "after-0": 2, "before-1": 2, "after-1": 4, "last": 4, "final": 4}


@both
@pytest.mark.parametrize("how", ["fork", "export"])
def test_a_copy_made_after_a_kill_within_an_iteration_resumes(client, name, tmp_path, kind, how):
    def script(way):
        model = network(nn.BatchNorm1d(6))
        return fit(way, model, way.sgd(model), net=model)

    with pytest.raises(Killed):
        run(script, kind(client, name, {(1, 2): 1}))
    if how == "fork":
        client.open(name).fork(name + "-copy")
    else:
        client.open(name).export(tmp_path / "state")
        client.import_file(name + "-copy", tmp_path / "state")
    assert client.info(name + "-copy").step == 3
    assert_same(run(script, kind(client, name + "-copy")), run(script, Stock()))


@both
def test_excluded_tensors_are_compared_and_not_stored(client, name, kind):
    def script(way, offset=0):
        model = network()
        model[0].requires_grad_(False).weight.add_(offset)
        return fit(way, model, way.sgd(model[-1]), net=model, exclude=["0.*"])

    check(script, kind, client, name, [(1, 1)])
    state = client.open(name).state()
    assert not any("0." in key for key in (*state.parameters, *state.buffers) if "optimizer" not in key)
    with pytest.raises(optstate.ResumeMismatch, match=r"'0\.weight' of net was excluded"):
        run(script, kind(client, name), offset=1)


@both
def test_two_loops_with_lines_between(client, name, kind):
    def script(way):
        model = network()
        optimizer = way.sgd(model)
        loop, loader = way.keep(optimizer, model=model), shuffled(size=6)
        for total in (2, 4):
            for epoch in loop.epochs(total):
                for batch in loop.batches(loader):
                    train(model, optimizer, batch)
                    way.may_die(epoch, loop.batch)
            way.may_die(total)
            if total == 2:
                optimizer.param_groups[0]["lr"] *= 0.5
                model[0].bias.data.add_(1)
        return model

    check(script, kind, client, name)


@both
def test_state_beyond_the_limit_on_harness_state(client, name, kind):
    def script(way):
        model, kept = network(), {"array": np.random.rand(200_000), "best": None}

        def after():
            kept.update(array=kept["array"] + 1, best=copy.deepcopy(model.state_dict()))

        fit(way, model, way.sgd(model), after=after, kept=kept, epochs=2)
        return [model, kept]

    check(script, kind, client, name, [(1, 1)])


def test_a_parameter_that_is_grown_trains_on_and_must_be_built_grown(client, name):
    def script(way, width=6):
        model = nn.Linear(4, width, bias=False)
        optimizer = way.sgd(model)

        def grow(epoch):
            if epoch == 1 and len(model.weight) == 6:
                model.weight = nn.Parameter(torch.cat([model.weight.data, torch.ones(2, 4)]))
                optimizer.param_groups[0]["params"][0] = model.weight

        return fit(way, model, optimizer, opening=grow, net=model)

    for kind in (Server, Saved):
        session = f"{name}-{kind.__name__}"
        with pytest.raises(optstate.ResumeMismatch, match="grown"):
            survive(script, kind, client, session, [(2, 2)])
        assert_same(run(script, kind(client, session), width=8), run(script, Stock()))


@both
def test_an_excluded_tensor_that_changes_is_refused_at_once(client, name, kind):
    def script(way):
        model = network(nn.BatchNorm1d(6))
        return fit(way, model, way.sgd(model), net=model, exclude=["*.running_*"])

    with pytest.raises(optstate.Unsupported, match=r"running_mean' of net is excluded, but has changed"):
        run(script, kind(client, name))


@both
@pytest.mark.parametrize("form", ["epochs", "cycle"])
def test_a_loop_that_goes_back_with_a_lower_rate(client, name, kind, form):
    def script(way):
        model, is_stock = network(nn.BatchNorm1d(6)), type(way) is Stock
        optimizer = way.sgd(model)
        loop, loader, group = way.keep(optimizer, model=model), shuffled(), optimizer.param_groups[0]
        for _ in loop.epochs(3) if form == "epochs" else [0]:
            for batch in loop.batches(loader) if form == "epochs" else loop.cycle(loader, steps=9):
                step = loop.step_count
                if is_stock and step == 4:
                    group["lr"] *= 0.5
                train(model, optimizer, batch)
                way.may_die(step)
                if not is_stock and step == 7 and group["lr"] == 0.1:
                    loop.reload(step=4)
                    group["lr"] *= 0.5
        return model

    check(script, kind, client, name, {(4,): 2, (8,): 1})


@pytest.mark.parametrize(("kind", "dtype"), [("Nesterov", torch.float32), ("AdamW", torch.bfloat16)])
def test_a_probe_and_masters_come_back_within_an_epoch(make, client, name, kind, dtype):
    def script(way):
        model = network(nn.BatchNorm1d(6)).to(dtype)
        optimizer = make(model, kind, session=way.name, resume=True)
        fit(way, model, optimizer, shuffled(ROWS.to(dtype), 6), opening=lambda _: model[0].bias.data.mul_(0.5))
        return [model, int(optimizer.session.digest()[:12], 16)]

    expected = run(script, Server(client, name + "-whole"))
    assert_same(survive(script, Server, client, name, itertools.product(range(3), (1, 2))), expected)


@both
@pytest.mark.parametrize("first", ["attached", "absent"])
def test_a_scheduler_made_in_the_loop_is_kept_within_its_epoch_and_named_later(client, name, kind, first):
    def script(way):
        model = network()
        optimizer = way.sgd(model)
        current = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) if first == "attached" else None]

        def opening(epoch):
            if epoch == 1:
                current[0] = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

        after = lambda: current[0] and current[0].step()  # noqa: E731
        return fit(way, model, optimizer, shuffled(size=3), opening=opening, after=after, scheduler=current[0])

    check(script, kind, client, name, [(1, 1), (1, 2), (1, 4)])
    with pytest.raises(optstate.ResumeMismatch, match="StepLR"):
        survive(script, kind, client, name + "-later", [(2, 2)])


@both
def test_a_loop_that_commits_each_epoch_keeps_its_loaders_generator(client, name, kind):
    def script(way):
        model, place = network(), {"epoch": 0}
        optimizer = way.sgd(model)
        loop = way.keep(optimizer, place=place)
        loader = shuffled(OwnNoise(), generator=torch.Generator().manual_seed(1))
        while loop.step_count >= 0 and place["epoch"] < 3:
            for batch in loader:
                train(model, optimizer, batch)
                way.may_die(place["epoch"])
            place["epoch"] += 1
            loop.commit()
        return model

    check(script, kind, client, name)


@both
def test_leaving_cycle_ends_its_workers_and_it_goes_on_when_entered_again(client, name, kind):
    def script(way):
        model, others = network(), set(multiprocessing.active_children())
        optimizer = way.sgd(model)
        loop, loader = way.keep(optimizer, model=model), shuffled(num_workers=1, multiprocessing_context="fork")
        for stop in [None] if type(way) is Stock else [1, None]:
            for batch in loop.cycle(loader, steps=6):
                train(model, optimizer, batch)
                if loop.batch == stop:
                    break
            if stop:
                assert set(multiprocessing.active_children()) <= others
        return model

    assert_same(run(script, kind(client, name)), run(script, Stock()))
