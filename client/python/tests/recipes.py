"""Composes training scripts from ingredients."""

import copy
import random

import numpy as np
import torch
from scripts import ROWS, network, shuffled
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

EPOCHS, BATCHES = 3, 3


class Noisy(Dataset):
    """Adds noise from a function, as augmentation does."""

    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + self.noise()


class OwnNoise(Noisy):
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def noise(self):
        return self.rng.normal()


class Counting:
    """A sampler that counts its passes."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(len(ROWS)).tolist())


class InPlace:
    """A loader that shuffles its own order again for each pass."""

    def __init__(self):
        self.order = list(range(len(ROWS)))

    def __iter__(self):
        random.shuffle(self.order)
        return (ROWS[self.order[start : start + 4]] for start in range(0, len(ROWS), 4))


def hidden_noise():
    """Draws from a generator that nothing can reach."""
    return map(lambda rng: rng.random(), iter(lambda rng=random.Random(1): rng, None)).__next__  # noqa: B008, C417


LOADERS = {
    "list": lambda: list(ROWS.split(4)),
    "shuffled": shuffled,
    "seeded": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "global noise": lambda: shuffled(Noisy(lambda: torch.randn(()) + random.random() + np.random.rand())),
    "own noise": lambda: shuffled(OwnNoise()),
    "counting sampler": lambda: DataLoader(ROWS, 4, sampler=Counting()),
    "epoch sampler": lambda: DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 1, 0)),
    "shuffled in place": InPlace,
    "stateful": lambda: StatefulDataLoader(ROWS, 4, shuffle=True),
    "hidden noise": lambda: shuffled(Noisy(hidden_noise())),
}

SCHEDULERS = {
    "none": None,
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda k: 0.9**k),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 9),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
    "sequence": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1, 0.7)], [2]),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1, threshold=0.5),
}


class Annealed(nn.Module):
    """Keeps a counter, a generator and a running mean where `state_dict` does not show them."""

    def __init__(self):
        super().__init__()
        self.calls, self.generator = 0, torch.Generator().manual_seed(2)
        self.register_buffer("mean", torch.zeros(6), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().mean(0), 0.5)
        return x - self.mean + torch.randn(x.shape, generator=self.generator) / self.calls


class Lookahead(torch.optim.Optimizer):
    """Keeps its slow weights in the state of the optimizer that it wraps, as the common versions do."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0
        self.param_groups, self.state, self.defaults = optimizer.param_groups, optimizer.state, optimizer.defaults

    def step(self):
        self.optimizer.step()
        self.count += 1
        for parameter in (p for group in self.param_groups for p in group["params"] if self.count % 2 == 0):
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            parameter.data.copy_(slow.lerp_(parameter.data, 0.5))

    def zero_grad(self):
        self.optimizer.zero_grad()


LAYERS = {"none": list, "batch norm": lambda: [nn.BatchNorm1d(6)], "annealed": lambda: [Annealed()]}
LAYERS["lazy"] = lambda: [nn.LazyLinear(6), nn.LazyBatchNorm1d()]

INGREDIENTS = {
    "loop": ["epochs", "epochs", "epochs", "passes", "cycle", "steps", "own"],
    "loader": list(LOADERS),
    "layers": list(LAYERS),
    "scheduler": list(SCHEDULERS),
    "attaches": [True, True, False],
    "head": ["together", "frozen at first", "added later", "second optimizer"],
    "opening": ["nothing", "lower rate", "clear state", "shrink weights", "draw", "freeze statistics"],
    "accumulates": [False, False, True],
    "scales": [False, False, True],
    "wrapped": [False, False, False, True],
    "follows": [False, True],
    "tensor rate": [False, False, False, True],
}


def draw(seed):
    rng = random.Random(seed)
    recipe = {name: rng.choice(choices) for name, choices in INGREDIENTS.items()}
    if recipe["head"] == "added later":  # PyTorch's schedulers fail on a group that comes after them.
        recipe["scheduler"] = "none"
    if recipe["loop"] == "own":  # The server's step count is then the script's count of iterations.
        recipe |= {"accumulates": False, "scales": False}
    if recipe["loop"] == "cycle" and recipe["loader"] == "epoch sampler":
        recipe["loader"] = "shuffled"
    if recipe["layers"] == "lazy":
        recipe["follows"] = False
    return recipe


class Cooked:
    """The script of a recipe."""

    def __init__(self, way, recipe):
        self.way, self.recipe = way, recipe
        body = self.body = network(*LAYERS[recipe["layers"]]())
        self.model = nn.ModuleDict({"body": body})
        if recipe["follows"]:
            self.model["teacher"] = copy.deepcopy(body).requires_grad_(False)
        self.head = body[-1].requires_grad_(recipe["head"] in ("together", "second optimizer"))
        apart = recipe["head"] in ("added later", "second optimizer")
        named = list(body.named_parameters("body"))
        rate = torch.tensor(0.125, dtype=torch.float64) if recipe["tensor rate"] else 0.125
        self.inner = way.sgd(named[:-2] if apart else named, lr=rate)
        self.optimizer = Lookahead(self.inner) if recipe["wrapped"] else self.inner
        self.second = torch.optim.Adam(self.head.parameters(), 0.05) if recipe["head"] == "second optimizer" else None
        self.scheduler = SCHEDULERS[recipe["scheduler"]] and SCHEDULERS[recipe["scheduler"]](self.inner)
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2, enabled=recipe["scales"])
        self.loader, self.totals, self.shift = LOADERS[recipe["loader"]](), {"loss": 0.0, "seen": 0}, 0
        objects = {"totals": self.totals}
        if recipe["attaches"]:
            objects |= {"model": self.model, "scheduler": self.scheduler, "scaler": self.scaler, "second": self.second}
        self.loop = way.keep(self.optimizer, **objects)

    def open_epoch(self, epoch):
        recipe = self.recipe
        if recipe["loader"] == "epoch sampler":
            self.loader.sampler.set_epoch(epoch)
        if recipe["opening"] == "draw" and recipe["loop"] == "epochs":
            self.shift = torch.rand(())
        if epoch == 1:
            if recipe["head"] in ("frozen at first", "added later"):
                self.head.requires_grad_(True)
            if recipe["head"] == "added later":
                self.inner.add_param_group({"params": self.head.named_parameters("head"), "lr": 0.03})
            if recipe["opening"] == "lower rate":
                self.inner.param_groups[0]["lr"] *= 0.5
            elif recipe["opening"] == "clear state":
                self.inner.state.clear()
            elif recipe["opening"] == "shrink weights":
                self.body[0].weight.data.mul_(0.5)
            elif recipe["opening"] == "freeze statistics":
                self.body[1].eval()
        self.way.may_die("opening", epoch)

    def iterate(self, batch):
        recipe, totals, index = self.recipe, self.totals, self.totals["seen"]
        loss = (self.body(batch) - self.shift - 1).square().mean()
        self.scaler.scale(loss * (torch.inf if recipe["scales"] and index == 3 else 1)).backward()
        totals["loss"] += loss.item()
        totals["seen"] += 1
        self.way.may_die("before the step", index)
        if not recipe["accumulates"] or index % 2:
            for optimizer in filter(None, (self.optimizer, self.second)):
                self.scaler.step(optimizer)
                optimizer.zero_grad()
            self.way.may_die("after the step", index)
            self.scaler.update()
            if self.scheduler:
                self.scheduler.step(*[loss.item()] * (recipe["scheduler"] == "plateau"))
        if recipe["follows"]:
            for follower, leader in zip(self.model["teacher"].parameters(), self.body.parameters(), strict=True):
                follower.data.lerp_(leader.data, 0.3)
        self.way.may_die("at the end", index)

    def run(self):
        loop, kind, total = self.loop, self.recipe["loop"], EPOCHS * BATCHES
        if kind in ("epochs", "passes"):
            for epoch in loop.epochs(EPOCHS) if kind == "epochs" else range(loop.epoch, EPOCHS):
                self.open_epoch(epoch)
                for batch in loop.batches(self.loader):
                    self.iterate(batch)
                self.totals["loss"] /= 2
                self.way.may_die("closing", epoch)
        else:
            items = range(loop.step_count, total) if kind == "own" else None
            for item in items or (loop.cycle(self.loader, steps=total) if kind == "cycle" else loop.steps(total)):
                if self.totals["seen"] % BATCHES == 0:
                    self.open_epoch(self.totals["seen"] // BATCHES)
                self.iterate(item if kind == "cycle" else ROWS[torch.randperm(len(ROWS))[:4]])
                if kind == "own":
                    loop.commit()
        rates = [float(group["lr"]) for group in self.inner.param_groups]
        return [self.model, self.totals, rates, self.scaler.get_scale(), torch.rand(())]


def cook(way, recipe):
    return Cooked(way, recipe).run()
