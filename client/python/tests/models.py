"""Small models and loops that the PyTorch tests share."""

import torch
from torch import nn

import optstate.torch


def network(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(dtype)


def backward(model, step):
    model.zero_grad()
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    loss = (model(inputs.to(next(model.parameters()).dtype)) - 1).square().mean()
    loss.backward()
    return loss


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
    return model


def assert_same(first, second, tolerance=0.0):
    first, second = (x.state_dict() if isinstance(x, nn.Module) else x for x in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def maker(client, session):
    """Returns a function that makes one of our optimizers, by default SGD with momentum, in a session."""

    def make(parameters, kind="SGD", **options):
        parameters = parameters.named_parameters() if isinstance(parameters, nn.Module) else parameters
        defaults = {"lr": 0.1, "session": session} | ({} if kind.startswith("Ada") else {"momentum": 0.9})
        return getattr(optstate.torch, kind)(parameters, client=client, **defaults | options)

    return make


def reference(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9} | options)
