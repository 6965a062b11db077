"""The optimizer and its learning rate schedule."""

import math

import torch
from torch import nn

from ..config import OptimizerConfig
from ..models.base import Model
from .soap import Soap


def create_optimizer(model: Model, config: OptimizerConfig, has_loss_scaling: bool = False) -> torch.optim.Optimizer:
    backbone_parameters = set(model.get_backbone_parameters())
    parameters: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameters.setdefault((parameter in backbone_parameters, parameter.ndim > 1), []).append(parameter)
    groups = []
    for (in_backbone, is_weight), members in parameters.items():
        peak_lr = config.lr * (config.backbone_lr_factor if in_backbone else 1)
        groups.append({"params": members, "peak_lr": peak_lr, "weight_decay": config.weight_decay * is_weight})
    if config.name == "soap":
        return Soap(groups)
    if config.name == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    optimizer = torch.optim.SGD(groups, momentum=0.9, fused=True)
    # Fused SGD leaves its momentum buffers uninitialized if the scaler skips the first step.
    for parameter in (parameter for members in parameters.values() for parameter in members if has_loss_scaling):
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def compute_lr_factor(step: int, step_count: int, config: OptimizerConfig) -> float:
    warmup = min(1, (step + 1) / (min(config.warmup_steps, step_count // 4) + 1))
    if config.schedule == "cosine":
        return warmup * (1 + math.cos(math.pi * step / step_count)) / 2
    return warmup * 0.1 ** ((6 * step >= 4 * step_count) + (6 * step >= 5 * step_count))
