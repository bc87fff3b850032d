"""Scripts as people habitually write them. Each is killed everywhere, under both kinds of loop."""

import io
import random
from itertools import islice

import numpy as np
import pytest
import torch
from scripts import ROWS, WAYS, Saved, Stock, check, network, quick_searches, shuffled, survive, train  # noqa: F401
from torch.utils.data import DataLoader, WeightedRandomSampler, random_split
from tqdm import tqdm

import optstate

both = pytest.mark.parametrize("kind", WAYS)


def begin(way, **objects):
    model = network()
    optimizer = way.sgd(model)
    return model, optimizer, way.keep(optimizer, model=model, **objects)


@both
@pytest.mark.parametrize(
    "numbered",
    [
        lambda loop, batches: enumerate(batches, 1),
        lambda loop, batches: enumerate(tqdm(batches, file=io.StringIO())),
        lambda loop, batches: enumerate(batches, 0 if type(loop) is Stock else loop.batch),
    ],
    ids=["plain", "around a progress bar", "from the loop's own count"],
)
def test_enumerate_counts_the_batches_before_a_resume(client, name, kind, numbered):
    def script(way):
        model, optimizer, loop = begin(way)
        loader = shuffled()
        for count, epoch in enumerate(loop.epochs(2)):
            for index, batch in numbered(loop, loop.batches(loader)):
                train(model, optimizer, batch * (index + count))
                way.may_die(epoch, loop.batch)
        return model

    check(script, kind, client, name)


@both
def test_enumerate_starts_anew_around_a_second_loop(client, name, kind):
    def script(way):
        model, optimizer, loop = begin(way)
        for total in (2, 5):
            for index, step in enumerate(loop.steps(total)):
                train(model, optimizer, ROWS * index)
                way.may_die(step)
        return model

    check(script, kind, client, name)


def test_an_enumerate_around_the_whole_script_is_left_alone(client, name):
    def script(way):
        def epochs():
            model, optimizer, loop = begin(way)
            for step in loop.steps(3):
                train(model, optimizer, ROWS)
                way.may_die(step)
            yield model

        return [index for index, _ in enumerate(epochs())]

    assert survive(script, Saved, client, name, [(2,)]) == [0]


@pytest.mark.parametrize(("wrapper", "limit"), [("islice", islice), ("zip", lambda items, n: zip(range(n), items))])  # noqa: B905
def test_a_limit_around_a_resumed_loop_is_refused(client, name, wrapper, limit):
    def script(way):
        model, optimizer, loop = begin(way)
        for _ in loop.epochs(2):
            for _ in limit(loop.batches(shuffled()), 2):
                train(model, optimizer, ROWS)
                way.may_die(loop.batch)

    with pytest.raises(optstate.ResumeMismatch, match=rf"the {wrapper}\(\) around that loop would start over"):
        survive(script, Saved, client, name, [(2,)])


@both
def test_setup_after_attaching_draws_what_it_drew_before(client, name, kind):
    def script(way):
        model, optimizer, loop = begin(way)
        rows, noise = random_split(ROWS, [8, 4])[0], torch.randn(4)
        for epoch in loop.epochs(2):
            for batch in loop.batches(shuffled(rows)):
                train(model, optimizer, batch + noise)
                way.may_die(epoch, loop.batch)
        return model

    check(script, kind, client, name)


@both
def test_setup_after_the_optimizer_of_a_scripts_own_loop(client, name, kind):
    def script(way):
        model = network()
        optimizer = way.sgd(model)
        rows = torch.randn(4, 4)
        loop = way.keep(optimizer)
        for step in range(loop.step_count, 3):
            train(model, optimizer, rows)
            way.may_die(step)
            loop.commit()
        return model

    check(script, kind, client, name, [(1,), (2,)])


@both
def test_containers_are_restored_in_place(client, name, kind):
    def script(way):
        order, losses, mean, counts = list(range(4)), [], torch.zeros(4), np.zeros(4)
        model, optimizer, loop = begin(way, order=order, losses=losses, mean=mean, counts=counts)
        for epoch in loop.epochs(3):
            random.shuffle(order)
            for index in loop.batches(order):
                train(model, optimizer, ROWS[index])
                losses.append(model(ROWS[0]).item())
                mean.lerp_(ROWS[index], 0.1)
                counts[index] += epoch
                way.may_die(epoch, loop.batch)
        return model, order, losses, mean, counts

    check(script, kind, client, name)


def test_a_list_of_optimizers_and_a_dict_of_modules(client, name):
    def script(way):
        models = {"first": network(), "second": network()}
        first, *others = [torch.optim.Adam(model.parameters()) for model in models.values()]
        loop = way.keep(first, models=models, others=others)
        for step in loop.steps(3):
            for model, optimizer in zip(models.values(), [first, *others], strict=True):
                train(model, optimizer, ROWS)
            way.may_die(step)
        return list(models.values())

    check(script, Saved, client, name)


@both
def test_a_sampler_whose_weights_follow_the_model(client, name, kind):
    def script(way):
        loader = DataLoader(ROWS, 4, sampler=WeightedRandomSampler(torch.ones(12), 8))
        model, optimizer, loop = begin(way)
        for epoch in loop.epochs(3):
            for batch in loop.batches(loader):
                train(model, optimizer, batch)
                way.may_die(epoch, loop.batch)
            loader.sampler.weights = model(ROWS).detach().flatten().mul(9).softmax(0).double()
            way.may_die(epoch)
        return model

    check(script, kind, client, name)


@both
def test_an_epoch_that_resumes_without_batches_says_so(client, name, kind, caplog):
    def script(way):
        model, optimizer, loop = begin(way)
        for _ in loop.epochs(1):
            for batch in loop.batches([ROWS]):
                train(model, optimizer, batch)
            way.may_die()

    survive(script, kind, client, name, [()])
    assert "epoch 0 resumes with all its batches done" in caplog.text


@both
def test_a_second_loop_with_a_loader_of_another_batch_size(client, name, kind):
    def script(way):
        phases = [(1, shuffled()), (2, shuffled(ROWS[:6], 3))]
        model, optimizer, loop = begin(way)
        for total, loader in phases:
            for epoch in loop.epochs(total):
                way.may_die(epoch)
                for batch in loop.batches(loader):
                    train(model, optimizer, batch)
        return model

    check(script, kind, client, name)
