"""Choose the device, the precision and the number of loader workers."""

import os
from dataclasses import dataclass
from typing import Literal

import torch

from ...errors import LabelsetsError
from ...utils.parallel import get_core_count
from ..config import Config

type Precision = Literal["bf16", "fp16", "fp32"]

# CUDA and ROCm report these if a GPU can run none of the binaries or PTX in the torch build.
NO_KERNEL_ERRORS = ("no kernel image", "kernel image is invalid", "invalid device function", "unsupported toolchain")


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    precision: Precision
    worker_count: int

    @classmethod
    def from_config(cls, config: Config) -> "DeviceConfig":
        """Resolve the automatic settings of `config` for this machine."""
        if config.device == "cuda" and not torch.cuda.is_available():
            raise LabelsetsError("device=cuda was requested, but torch finds no CUDA device")
        core_count = max(1, get_core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        default_precision: Precision
        if config.device != "cpu" and torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
            _ensure_kernels(device)
            default_precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
            worker_count = min(12, core_count)
        else:
            device = torch.device("cpu")
            has_bf16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
            default_precision = "bf16" if has_bf16 else "fp32"
            worker_count = max(1, core_count // 8)
        precision = default_precision if config.precision == "auto" else config.precision
        return cls(device, precision, worker_count if config.workers is None else config.workers)

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32")

    def create_scaler(self) -> torch.amp.GradScaler:
        """Loss scaling keeps small fp16 gradients from underflowing. In bf16 and fp32 the scaler is a no-op."""
        return torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")


def _ensure_kernels(device: torch.device) -> None:
    """Launch one kernel, so that the driver decides on binary compatibility and PTX."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if not any(message in str(error) for message in NO_KERNEL_ERRORS):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        raise LabelsetsError(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} (compute capability "
            f"{major}.{minor}), only for {', '.join(torch.cuda.get_arch_list())}; install a torch build for this GPU, "
            "or use the CPU with --set device=cpu (for commands without --set, set CUDA_VISIBLE_DEVICES= in the "
            "environment)"
        ) from error
