"""SOAP (Vyas et al., 2024): AdamW in the eigenbasis of each weight's gradient covariance.

A head on frozen features is an ill-conditioned problem with few parameters, so the rotations cost less than the steps
that they save.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

MOMENTUM, VARIANCE_DECAY, COVARIANCE_DECAY, EPSILON = 0.9, 0.99, 0.95, 1e-8
COVARIANCE_INTERVAL, BASIS_INTERVAL = 2, 25  # steps
EARLY_BASIS_STEPS = (1, 4, 10)  # the covariances change fastest at first
MAX_AXIS_LENGTH = 512  # a longer axis is not rotated
CHANNEL_MULTIPLE = 384  # its divisors are the usual channel counts, by which a flattened input is factored again


class Soap(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    weight, gradient = (t.movedim(1, -1) if t.ndim > 2 else t for t in (parameter, parameter.grad))
                    update, bias_correction = _compute_update(_factor_axes(gradient), self.state[parameter])
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * bias_correction)


def _factor_axes(gradient: Tensor) -> Tensor:
    """Return the gradient of a weight as [outputs, positions, channels], and that of a bias as it is."""
    if gradient.ndim < 2:
        return gradient
    input_count = gradient.shape[-1]
    return gradient.reshape(len(gradient), -1, gcd(input_count, CHANNEL_MULTIPLE) if input_count > 512 else input_count)


def _compute_update(gradient: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, float]:
    """Advance `state`. Return Adam's update for `gradient`, and its bias correction factor."""
    if not state:
        state["step"] = torch.zeros((), device="cpu")
        state["momentum"], state["variance"] = (gradient.new_zeros(gradient.shape) for _ in range(2))
    step = int(state["step"].add_(1))
    axes = [axis for axis, length in enumerate(gradient.shape) if gradient.ndim > 1 and 1 < length <= MAX_AXIS_LENGTH]
    if step % COVARIANCE_INTERVAL == 0 or step <= EARLY_BASIS_STEPS[-1]:
        for axis in axes:
            rows = gradient.movedim(axis, 0).flatten(1) if axis < 2 else gradient.flatten(0, 1).T
            if step == 1:
                state[f"covariance_{axis}"] = gradient.new_zeros(len(rows), len(rows))
            state[f"covariance_{axis}"].addmm_(rows, rows.T, beta=COVARIANCE_DECAY)
    if step % BASIS_INTERVAL == 0 or step in EARLY_BASIS_STEPS:
        momentum = _rotate(state["momentum"], state, is_inverse=True)
        for axis in axes:
            state[f"basis_{axis}"] = _compute_eigenvectors(state[f"covariance_{axis}"])
        state["momentum"] = _rotate(momentum, state)
    rotated = _rotate(gradient, state)
    momentum = state["momentum"].lerp_(rotated, 1 - MOMENTUM)
    variance = state["variance"].mul_(VARIANCE_DECAY).addcmul_(rotated, rotated, value=1 - VARIANCE_DECAY)
    update = _rotate(momentum / variance.sqrt().add_(EPSILON), state, is_inverse=True)
    return update, (1 - VARIANCE_DECAY**step) ** 0.5 / (1 - MOMENTUM**step)


def _compute_eigenvectors(covariance: Tensor) -> Tensor:
    """The solver fails on denormal or non-finite input. The trainer reports the latter, from the loss."""
    covariance = (covariance.double() / covariance.trace()).nan_to_num_(0, 0, 0)
    covariance.diagonal().add_(1e-10)
    return torch.linalg.eigh(covariance)[1].float().contiguous()


def _rotate(values: Tensor, state: dict[str, Tensor], is_inverse: bool = False) -> Tensor:
    """Express each axis of `values` in its eigenbasis, if `state` has one."""
    for axis in range(values.ndim):
        if (basis := state.get(f"basis_{axis}")) is not None:
            basis = basis if is_inverse else basis.T
            values = values @ basis.T if axis == 2 else (basis @ values.flatten(axis + 1)).view_as(values)
    return values
