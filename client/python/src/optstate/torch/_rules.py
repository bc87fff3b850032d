"""The optimizers. Each takes PyTorch's arguments, and those of Storage.

`foreach` and `fused` choose among PyTorch's own kernels, so they are accepted and have no effect.
"""

from typing import Any, ClassVar, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optstate.torch._dialect import Dialect
from optstate.torch._optimizer import Optimizer, Storage


class SGD(Optimizer):
    """torch.optim.SGD, with the bits that it gives on a CPU."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **storage: Unpack[Storage],
    ) -> None:
        sent = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        defaults = {**sent, "foreach": foreach, "differentiable": differentiable, "fused": fused}
        super().__init__(params, defaults, Dialect("sgd", tuple(sent), {"momentum_buffer": "velocity"}), **storage)


class Adam(Optimizer):
    """torch.optim.Adam, to rounding."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **storage: Unpack[Storage],
    ) -> None:
        sent = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
        }
        defaults = {
            **sent,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        slots = {"exp_avg": "velocity", "exp_avg_sq": "second_moment", "max_exp_avg_sq": "max_second_moment"}
        dialect = Dialect("adamw" if decoupled_weight_decay else "adam", tuple(sent), slots)
        super().__init__(params, defaults, dialect, **storage)


class AdamW(Adam):
    """torch.optim.AdamW, to rounding."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)


class RMSprop(Optimizer):
    """torch.optim.RMSprop, to rounding."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **storage: Unpack[Storage],
    ) -> None:
        sent = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "maximize": maximize,
        }
        defaults = {**sent, "capturable": capturable, "foreach": foreach, "differentiable": differentiable}
        slots = {"square_avg": "second_moment", "momentum_buffer": "velocity", "grad_avg": "mean_gradient"}
        super().__init__(params, defaults, Dialect("rmsprop", tuple(sent), slots, {"alpha": "beta2"}), **storage)


class Adagrad(Optimizer):
    """torch.optim.Adagrad, to rounding, for dense gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **storage: Unpack[Storage],
    ) -> None:
        sent = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
        }
        defaults = {**sent, "foreach": foreach, "differentiable": differentiable, "fused": fused}
        renamed = {"initial_accumulator_value": "initial_accumulator"}
        super().__init__(
            params, defaults, Dialect("adagrad", tuple(sent), {"sum": "second_moment"}, renamed), **storage
        )


class _Displacement(Optimizer):
    _rule: ClassVar[str]
    _probes: ClassVar[bool] = False

    def __init__(self, params: ParamsT, lr: float | Tensor, momentum: float = 0, **storage: Unpack[Storage]) -> None:
        dialect = Dialect(self._rule, ("lr", "momentum"), {"velocity": "velocity"}, probes=self._probes)
        super().__init__(params, {"lr": lr, "momentum": momentum, "rule": self._rule}, dialect, **storage)


class HeavyBall(_Displacement):
    """Polyak's rule: v ← βv − ηg; x ← x + v. Unlike in SGD, a new rate affects only new gradients."""

    _rule = "heavy-ball"


class Nesterov(_Displacement):
    """HeavyBall with the gradient taken at the probe x + βv.

    The model holds the probe while it trains. Evaluate and save it inside `true_parameters()`.
    """

    _rule = "nesterov"
    _probes = True
