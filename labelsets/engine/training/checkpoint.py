"""Save and load the state from which a run resumes exactly."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..methods.base import TrainingHook
from ..runs.directory import add_prefix, read_tensors, strip_prefix, write_tensors


@dataclass
class TrainerState:
    step: int = 0
    seconds: float = 0.0
    best_score: float = -math.inf


def save_checkpoint(
    path: Path, state: TrainerState, method: TrainingHook, optimizer: Optimizer, scaler: GradScaler
) -> None:
    tensors = add_prefix("network", method.context.model.state_dict()) | add_prefix("method", method.state_dict())
    for index, parameter_state in optimizer.state_dict()["state"].items():
        tensors |= add_prefix(f"optimizer.{index}", parameter_state)
    for name, value in scaler.state_dict().items():  # empty unless the precision is fp16
        tensors[f"scaler.{name}"] = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    scalars = {name: torch.tensor(value, dtype=torch.float64) for name, value in asdict(state).items()}
    write_tensors(path, tensors | add_prefix("position", scalars))


def load_checkpoint(path: Path, method: TrainingHook, optimizer: Optimizer, scaler: GradScaler) -> TrainerState:
    tensors, optimizer_state = read_tensors(path), optimizer.state_dict()
    method.context.model.load_state_dict(strip_prefix("network", tensors))
    for index, parameter in enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]):
        # A fused optimizer needs its state in the parameter's memory layout, and the file is row-major.
        optimizer_state["state"][index] = {
            name: torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value.clone()
            for name, value in strip_prefix(f"optimizer.{index}", tensors).items()
        }
    optimizer.load_state_dict(optimizer_state)
    # A bf16 or fp32 checkpoint has no scaler state, and a disabled scaler ignores that of an fp16 checkpoint.
    if scaler_state := strip_prefix("scaler", tensors):
        scaler.load_state_dict({name: value.item() for name, value in scaler_state.items()})
    method.load_state_dict(strip_prefix("method", tensors))
    scalars = {name: value.item() for name, value in strip_prefix("position", tensors).items()}
    return TrainerState(int(scalars["step"]), scalars["seconds"], scalars["best_score"])
