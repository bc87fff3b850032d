"""Flower strategies whose model, moments and round live in an optstate session."""

from optstate.flower._strategies import FedAdagrad, FedAdam, FedAvgM, FedYogi

__all__ = ["FedAdagrad", "FedAdam", "FedAvgM", "FedYogi"]
