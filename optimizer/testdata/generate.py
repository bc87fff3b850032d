"""Writes fixtures.jsonl: runs of PyTorch, Flower, optax and NumPy for the rules to match.

Needs torch, numpy, flwr and optax, and a CPU with FMA:

    python optimizer/testdata/generate.py

Hyperparameters carry the Go field names, and those left out take the other
library's defaults. `changes[k]` is applied before step k, from 0.
"""

import hashlib
import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
import torch
from flwr.app import Array, ArrayRecord
from flwr.serverapp import strategy

Settings = dict[str, Any]
Changes = dict[int, Settings]
Slots = dict[str, np.ndarray]

STEPS = 20
EXACT_LENGTH = 100_003  # compared by digest
CLOSE_LENGTH = 27  # compared to rounding, value by value

TORCH_NAMES = {
    "LR": "lr",
    "Momentum": "momentum",
    "Dampening": "dampening",
    "WeightDecay": "weight_decay",
    "Nesterov": "nesterov",
    "Maximize": "maximize",
    "Eps": "eps",
    "AMSGrad": "amsgrad",
    "LRDecay": "lr_decay",
    "InitialAccumulator": "initial_accumulator_value",
    "Centered": "centered",
}
TORCH_SLOTS = {
    "momentum_buffer": "Velocity",
    "exp_avg": "Velocity",
    "exp_avg_sq": "SecondMoment",
    "square_avg": "SecondMoment",
    "grad_avg": "MeanGradient",
    "sum": "SecondMoment",
    "max_exp_avg_sq": "MaxSecondMoment",
}
TORCH_CLASSES: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}
FLOWER_NAMES = {"LR": "eta", "Beta1": "beta_1", "Beta2": "beta_2", "Eps": "tau"}
FLOWER_CLASSES = {"yogi": strategy.FedYogi, "adagrad": strategy.FedAdagrad, "adam": strategy.FedAdam}


def series(stream: int, length: int, dtype: str) -> np.ndarray:
    """Values in [-1, 1), which fixtures_test.go computes too."""
    z = (np.arange(length, dtype=np.uint64) + np.uint64((stream << 32) + 1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return ((z.view(np.int64) >> 11) / 2.0**52).astype(dtype)


def run_numpy(rule: str, changes: Changes, length: int, dtype: str) -> Slots:
    """The classic rules. Nesterov's gradient is its probe minus the series."""
    x = series(0, length, dtype)
    v: np.ndarray = np.zeros(length, dtype)
    settings: Settings = {}
    for k in range(STEPS):
        settings |= changes.get(k, {})
        lr, carry, g = settings["LR"], settings["Momentum"] * v, series(k + 1, length, dtype)
        if rule == "nesterov":
            g = (x + carry) - g
        if rule == "momentum":
            v = carry + g
            x = x - lr * v
        else:
            v = carry - lr * g
            x = x + v
    return {"Parameters": x, "Velocity": v}


def torch_options(settings: Settings) -> Settings:
    options = {TORCH_NAMES[name]: value for name, value in settings.items() if name in TORCH_NAMES}
    if "Beta1" in settings:
        options["betas"] = (settings["Beta1"], settings["Beta2"])
    elif "Beta2" in settings:
        options["alpha"] = settings["Beta2"]
    return options


def run_torch(rule: str, changes: Changes, length: int, dtype: str) -> Slots:
    x = torch.from_numpy(series(0, length, dtype))
    optimizer = TORCH_CLASSES[rule]([x], **torch_options(changes[0]))
    for k in range(STEPS):
        optimizer.param_groups[0].update(torch_options(changes.get(k, {})))
        x.grad = torch.from_numpy(series(k + 1, length, dtype))
        optimizer.step()
    state = optimizer.state[x]
    return {"Parameters": x.numpy()} | {
        ours: state[name].numpy() for name, ours in TORCH_SLOTS.items() if name in state
    }


def run_flower(rule: str, changes: Changes, length: int, dtype: str) -> Slots:
    """The series stands for the clients' mean, so the gradient is x minus it."""
    settings = FEDADAM if rule == "adam" else changes[0]
    server = FLOWER_CLASSES[rule](**{FLOWER_NAMES[name]: value for name, value in settings.items()})
    x = series(0, length, dtype)
    for k in range(STEPS):
        server.current_arrays = {"x": x}
        mean = ArrayRecord({"x": Array(series(k + 1, length, dtype))})
        with mock.patch.object(strategy.FedAvg, "aggregate_train", return_value=(mean, None)):
            x = server.aggregate_train(k + 1, [])[0]["x"].numpy()
    slots = {"Parameters": x, "SecondMoment": server.v_t["x"]}
    return slots if rule == "adagrad" else slots | {"Velocity": -server.m_t["x"]}


def run_optax(rule: str, changes: Changes, length: int, dtype: str) -> Slots:
    names = {"LR": "learning_rate", "Beta1": "b1", "Beta2": "b2", "WeightDecay": "weight_decay"}
    jax.config.update("jax_enable_x64", True)
    optimizer = getattr(optax, rule)(**{names[name]: value for name, value in changes[0].items()})
    x = series(0, length, dtype)
    state = optimizer.init(x)
    for k in range(STEPS):
        updates, state = optimizer.update(series(k + 1, length, dtype), state, x)
        x = optax.apply_updates(x, updates)
    return {"Parameters": np.asarray(x), "Velocity": np.asarray(state[0].mu)}


FEDADAM = {"LR": 0.1, "Beta1": 0.9, "Beta2": 0.99, "Eps": 1e-3}


def fedadam_changes() -> Changes:
    """FedAdam is adam without bias correction and with a rate for each round."""
    changes: Changes = {k: {"LR": 0.1 * (1 - 0.99 ** (k + 2)) ** 0.5 / (1 - 0.9 ** (k + 2))} for k in range(STEPS)}
    changes[0] = FEDADAM | changes[0] | {"NoBiasCorrection": True}
    return changes


def cases() -> Iterator[tuple[str, str, Changes]]:
    base = {"LR": 0.1, "Momentum": 0.9}
    for rule in ("momentum", "heavy-ball", "nesterov"):
        yield "numpy", rule, {0: base, 10: {"LR": 0.03}}
        yield "numpy", rule, {0: base | {"Momentum": 0.0}}

    yield "torch", "sgd", {0: {}}
    yield "torch", "sgd", {0: base}
    yield "torch", "sgd", {0: base | {"Nesterov": True, "WeightDecay": 0.01}, 10: {"LR": 0.03, "Momentum": 0.8}}
    yield "torch", "sgd", {0: base | {"Dampening": 0.3, "Maximize": True, "WeightDecay": 0.02}}
    yield (
        "torch",
        "sgd",
        {0: {"LR": 0.0, "Dampening": 0.5, "WeightDecay": 0.1}, 3: base, 8: {"Momentum": 0.0}, 12: base},
    )

    tuned = {"LR": 0.05, "Beta1": 0.4, "Beta2": 0.7, "Eps": 1e-2, "WeightDecay": 0.1}
    for rule in ("adam", "adamw"):
        yield "torch", rule, {0: {}}
        yield "torch", rule, {0: tuned | {"AMSGrad": True}}
        yield "torch", rule, {0: tuned | {"Maximize": True}, 10: {"LR": 0.02, "Beta1": 0.8, "Beta2": 0.9}}

    yield "torch", "adagrad", {0: {}}
    yield "torch", "adagrad", {0: {"LR": 0.1, "LRDecay": 0.05, "InitialAccumulator": 0.2, "Eps": 1e-2}}
    yield "torch", "adagrad", {0: {"LR": 0.1, "WeightDecay": 0.1, "Maximize": True}}

    yield "flwr", "yogi", {0: {}}
    yield "flwr", "yogi", {0: {"LR": 0.1, "Beta1": 0.5, "Beta2": 0.6, "Eps": 1e-2}}
    yield "flwr", "adagrad", {0: {"LR": 0.1, "Eps": 1e-3}}
    yield "flwr", "adam", fedadam_changes()

    yield "torch", "rmsprop", {0: {}}
    yield "torch", "rmsprop", {0: {"Beta2": 0.8, "Eps": 1e-2, "Centered": True, "WeightDecay": 0.1, "Maximize": True}}
    yield "torch", "rmsprop", {0: {"Momentum": 0.5, "Beta2": 0.9, "Centered": True}, 10: {"LR": 0.003}}

    yield "optax", "lion", {0: {"LR": 0.01}}
    yield "optax", "lion", {0: {"LR": 0.1, "Beta1": 0.5, "Beta2": 0.8, "WeightDecay": 0.3}}


def fixture(source: str, rule: str, changes: Changes, dtype: str) -> Settings:
    exact = source == "numpy" or rule == "sgd"
    length = EXACT_LENGTH if exact else CLOSE_LENGTH
    libraries = {"numpy": run_numpy, "torch": run_torch, "flwr": run_flower, "optax": run_optax}
    slots = libraries[source](rule, changes, length, dtype)
    line = {"source": source, "version": version(source), "rule": rule, "dtype": dtype}
    run = {"length": length, "steps": STEPS, "changes": changes}
    if exact:
        return line | run | {"sha256": {name: hashlib.sha256(a.tobytes()).hexdigest() for name, a in slots.items()}}
    return line | run | {"values": {name: [float(str(value)) for value in a] for name, a in slots.items()}}


if __name__ == "__main__":
    lines = (json.dumps(fixture(*case, dtype)) + "\n" for case in cases() for dtype in ("float32", "float64"))
    Path(__file__).with_name("fixtures.jsonl").write_text("".join(lines))
