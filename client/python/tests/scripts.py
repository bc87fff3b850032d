"""Runs one training script with stock PyTorch, with the server's optimizer, or under Run, and kills it.

A script is a function of a `Way`. A kill is an exception, after which the script runs again from nothing.
"""

import gc
import itertools
import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import optstate.torch

ROWS = torch.linspace(-2, 2, 12 * 4).reshape(12, 4).sin()


class Killed(BaseException):
    pass


class Stock:
    """The script as it would be without optstate. It is its own loop."""

    override = False

    def __init__(self):
        self.batch = self.step_count = self.epoch = 0
        self.places = []
        """Where it could have been killed, in order."""
        self.loop = self

    def sgd(self, parameters, **options):
        parameters = parameters.named_parameters() if isinstance(parameters, nn.Module) else parameters
        return self._sgd(parameters, **{"lr": 0.1, "momentum": 0.9} | options)

    def _sgd(self, parameters, **options):
        return torch.optim.SGD(parameters, **options)

    def keep(self, optimizer, **objects):
        """Attaches some objects, and returns the loop."""
        return self

    def may_die(self, *place):
        self.places.append(place)

    def epochs(self, total):
        yield from range(self.epoch, total)
        self.epoch = total

    def batches(self, loader):
        self.batch = 0
        for batch in loader:
            self.batch += 1
            yield batch
            self.step_count += 1

    def steps(self, total):
        for step in range(self.step_count, total):
            yield step
            self.step_count += 1

    def cycle(self, loader, steps):
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            yield batch
            self.step_count += 1
            if self.step_count == steps:
                return

    def commit(self):
        self.step_count += 1


class Server(Stock):
    """With optstate.torch.SGD."""

    def __init__(self, client, name, kills=(), override=False):
        self.client, self.name, self.kills, self.override = client, name, kills, override

    def _sgd(self, parameters, **options):
        storage = {"client": self.client, "session": self.name, "resume": True, "override": self.override}
        return optstate.torch.SGD(parameters, **options, **storage)

    def keep(self, optimizer, **objects):
        self.loop = optimizer if hasattr(optimizer, "attach") else optimizer.optimizer
        if objects:
            self.loop.attach(**objects)
        return self.loop

    def may_die(self, *place):
        if place in self.kills and self.kills[place] > 0:
            self.kills[place] -= 1
            raise Killed

    def end(self, error):
        pass


class Saved(Server):
    """With torch.optim.SGD under Run."""

    every = 1
    loop = None
    _sgd = Stock._sgd

    def keep(self, optimizer, **objects):
        options = {"every": self.every, "override": self.override}
        self.loop = optstate.torch.Run(self.client, self.name, optimizer=optimizer, **options, **objects)
        return self.loop

    def end(self, error):
        if self.loop:
            self.loop.__exit__(error and type(error), error, None)


class SavedRarely(Saved):
    every = 2


WAYS = [Server, Saved]


def run(script, way, **arguments):
    """Runs a script as a new process would."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    if type(way) is Stock:
        return script(way, **arguments)
    try:
        result = script(way, **arguments)
    except BaseException as error:
        way.end(error)
        raise
    way.end(None)
    return result


def survive(script, kind, client, name, kills, **arguments):
    """Runs a script until it ends, and kills it at each place as often as `kills` says."""
    kills = Counter(kills)
    while True:
        with suppress(Killed):
            return run(script, kind(client, name, kills), **arguments)


def check(script, kind, client, name, kills=None, **arguments):
    """Asserts that a script ends as with stock PyTorch, killed once at each of some places or by default at all."""
    stock = Stock()
    expected = run(script, stock, **arguments)
    assert set(kills or stock.places) <= set(stock.places) != set()
    assert_same(survive(script, kind, client, name, kills or set(stock.places), **arguments), expected)


def network(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 1))


def shuffled(rows=ROWS, size=4, **options):
    return DataLoader(rows, size, shuffle=True, **options)


def train(model, optimizer, batch):
    model.zero_grad()
    (model(batch) - 1).square().mean().backward()
    optimizer.step()


def assert_same(ours, expected):
    def plain(result):
        if isinstance(result, list | tuple):
            return [plain(part) for part in result]
        return dict(result.state_dict()) if isinstance(result, nn.Module) else result

    torch.testing.assert_close(plain(ours), plain(expected), rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module", autouse=True)
def quick_searches():
    """Hides all that has been imported from the garbage collector, whose objects each run of a script searches."""
    torch.optim.SGD([torch.zeros(1)]).step()  # The first optimizer imports much.
    gc.freeze()
    yield
    gc.unfreeze()
