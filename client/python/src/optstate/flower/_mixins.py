"""Other Flower strategies, mixed into one of ours for their way of combining replies."""

from collections.abc import Mapping
from inspect import Parameter, signature
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt

from optstate._arrays import Array
from optstate.errors import Unsupported
from optstate.flower._arrays import check_names, read_values
from optstate.flower._mean import Update
from optstate.flower._replies import Sent

# These take a step of their own, from state that no session would hold.
_STATEFUL = (FedOpt, flower.FedAvgM, flower.FedXgbBagging, flower.FedXgbCyclic)


class Mixins:
    """The bases of a strategy other than `durable`, our class, and the Flower strategy `own` that it stands for."""

    def __init__(self, strategy: type, durable: type, own: type) -> None:
        order = strategy.__mro__
        others = [base for base in order if base not in own.__mro__ and not issubclass(base, durable)]
        self._own = own
        self._behind = [base for base in others if order.index(base) > order.index(durable)]
        for base in others:
            if problem := self._problem(base, order):
                raise Unsupported(f"{strategy.__name__} cannot mix in {base.__name__}: {problem}")
        self.aggregator: Any = next((base for base in self._behind if _aggregates(base)), None)
        """The base whose `aggregate_train` stands in for the mean, if there is one."""

    def _problem(self, base: type, order: tuple[type, ...]) -> str:
        if base not in self._behind:
            skips_step = _aggregates(base) and base.__module__.startswith("flwr.")
            return "it would aggregate and never step; list it after optstate's strategy" if skips_step else ""
        if _aggregates(base) and issubclass(base, _STATEFUL):
            return "it takes a step of its own, from state that the session would not hold"
        if _aggregates(base) and order.index(base) > order.index(flower.FedAvg):
            return "Flower would never call its aggregate_train; derive it from FedAvg"
        for name, argument in _arguments(base).items():
            if argument.default is Parameter.empty:
                return f"Flower's constructors cannot pass it {name}; mix in a subclass that gives {name} a default"
        return ""

    def take_arguments(self, options: dict[str, Any]) -> dict[str, Any]:
        """Removes the options that only a mixin knows, which Flower's constructors would refuse."""
        known = {name for base in self._behind for name in _arguments(base)} - _arguments(self._own).keys()
        return {name: options.pop(name) for name in known & options.keys()}

    def initialize(self, strategy: flower.FedAvg, taken: Mapping[str, Any]) -> None:
        """Runs the mixins' constructors again, with the options that the first run could not carry."""
        given = {name: getattr(strategy, name) for name in _arguments(flower.FedAvg)} | dict(taken)
        done: list[type] = []
        for base in self._behind:
            accepted = _arguments(base).keys()
            if accepted & taken.keys() and not any(issubclass(earlier, base) for earlier in done):
                vars(base)["__init__"](strategy, **{name: given[name] for name in accepted & given.keys()})
                done.append(base)


def _aggregates(base: type) -> bool:
    return "aggregate_train" in vars(base)


def _arguments(base: type) -> dict[str, Parameter]:
    """Returns the named arguments of a class's own constructor."""
    if "__init__" not in vars(base):
        return {}
    _, *arguments = signature(vars(base)["__init__"]).parameters.values()
    return {a.name: a for a in arguments if a.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)}


def update_towards(aggregate: ArrayRecord, sent: Sent) -> Update:
    """Returns the update whose target is a mixin's aggregate."""
    check_names(aggregate, {**sent.parameters, **sent.buffers})

    def buffer(name: str, like: Array) -> Array:
        values = aggregate[name].numpy()
        if like.dtype.kind == "f" or values.dtype.kind != "f":
            return values
        # A counter came back as a float. One that has not moved keeps the bits that a float cannot hold.
        return np.where(values == like, like, np.rint(values).astype(like.dtype))

    return Update(
        {name: like - read_values(name, aggregate, like) for name, like in sent.parameters.items()},
        {name: buffer(name, like) for name, like in sent.buffers.items()},
    )
