"""PyTorch optimizers whose state lives in an optstate session."""

from optstate.torch._diloco import DiLoCo
from optstate.torch._optimizer import Optimizer
from optstate.torch._rules import SGD, Adagrad, Adam, AdamW, HeavyBall, Nesterov, RMSprop
from optstate.torch._run import Run

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "DiLoCo", "HeavyBall", "Nesterov", "Optimizer", "RMSprop", "Run"]
