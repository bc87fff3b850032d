"""Flower's server optimizers as rules. The gradient of each is the global arrays minus the clients' mean."""

from math import sqrt
from typing import Any

from flwr.serverapp import strategy as flower

from optstate.flower._durable import Durable


class FedAvgM(Durable, flower.FedAvgM):
    """Flower's FedAvgM, which is the rule `sgd`. `nesterov` turns on PyTorch's form of Nesterov momentum."""

    _rule, _original = "sgd", flower.FedAvgM

    def __init__(self, *args: Any, nesterov: bool = False, **options: Any) -> None:
        super().__init__(*args, **options)
        self.nesterov = nesterov

    def _hyperparameters(self) -> dict[str, Any]:
        return {"lr": self.server_learning_rate, "momentum": self.server_momentum, "nesterov": self.nesterov}


class FedAdam(Durable, flower.FedAdam):
    """Flower's FedAdam, which is the rule `adam` with a bias correction of Flower's own in the rate."""

    _rule, _original = "adam", flower.FedAdam

    def _hyperparameters(self) -> dict[str, Any]:
        return {"lr": self.eta, "beta1": self.beta_1, "beta2": self.beta_2, "eps": self.tau, "bias_correction": False}

    def _rate_factor(self, server_round: int) -> float:
        # The exponent is one past the round, and so also counts rounds that had no replies.
        return sqrt(1 - self.beta_2 ** (server_round + 1)) / (1 - self.beta_1 ** (server_round + 1))


class FedYogi(Durable, flower.FedYogi):
    """Flower's FedYogi, which is the rule `yogi`."""

    _rule, _original = "yogi", flower.FedYogi

    def _hyperparameters(self) -> dict[str, Any]:
        return {"lr": self.eta, "beta1": self.beta_1, "beta2": self.beta_2, "eps": self.tau}


class FedAdagrad(Durable, flower.FedAdagrad):
    """Flower's FedAdagrad, which is the rule `adagrad`."""

    _rule, _original = "adagrad", flower.FedAdagrad

    def _hyperparameters(self) -> dict[str, Any]:
        return {"lr": self.eta, "eps": self.tau}
