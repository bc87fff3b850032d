"""PyTorch optimizers whose state lives in an optstate session."""

from optstate.torch._diloco import DiLoCo
from optstate.torch._optimizer import Optimizer
from optstate.torch._rules import SGD, Adam, AdamW, HeavyBall, Nesterov

__all__ = ["SGD", "Adam", "AdamW", "DiLoCo", "HeavyBall", "Nesterov", "Optimizer"]
