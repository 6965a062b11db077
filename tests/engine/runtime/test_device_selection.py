"""The choice of the device and the precision."""

import os
import subprocess
import sys

import pytest
import torch
from cli_helpers import get_cli_error

from labelsets.engine.config import Config
from labelsets.engine.runtime.device import DeviceConfig


def mock_gpu(monkeypatch, capability, launch_error=None):
    """Mock a GPU and a torch build for sm_75 and sm_80. Kernel launches raise `launch_error`, unless it is None."""

    def launch_kernel(*_, **__):
        if launch_error:
            raise RuntimeError(f"CUDA error: {launch_error}\nCUDA kernel errors might be asynchronously reported")
        return torch.tensor([1.0])

    monkeypatch.setattr(torch, "ones", launch_kernel)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Mock GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "compute_80"])
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or capability >= (8, 0)
    )


def test_a_gpu_without_kernels_causes_a_one_line_error_and_no_output(split_directory, tmp_path, monkeypatch):
    mock_gpu(monkeypatch, (6, 1), "no kernel image is available for execution on the device")
    message = get_cli_error("train", split_directory, "--preset", "demo", "-o", tmp_path / "run")
    for expected in ("Mock GPU", "capability 6.1", "sm_75, sm_80", "--set device=cpu", "CUDA_VISIBLE_DEVICES="):
        assert expected in message
    assert not (tmp_path / "run").exists()
    assert DeviceConfig.from_config(Config(device="cpu")).device.type == "cpu"


def test_other_cuda_errors_are_not_reported_as_missing_kernels(monkeypatch):
    mock_gpu(monkeypatch, (8, 0), "uncorrectable ECC error encountered")
    with pytest.raises(RuntimeError, match="ECC"):
        DeviceConfig.from_config(Config())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
def test_the_missing_kernel_error_of_a_real_driver_is_recognized():
    if any(name.startswith("compute_") for name in torch.cuda.get_arch_list()):
        pytest.skip("this torch build has PTX")
    program = "from labelsets.engine.runtime.device import Config, DeviceConfig; DeviceConfig.from_config(Config())"
    environment = os.environ | {"CUDA_FORCE_PTX_JIT": "1"}  # the driver then ignores the binary kernels
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert f"has no kernels for {torch.cuda.get_device_name(0)}" in result.stderr


@pytest.mark.parametrize(
    ("capability", "requested", "expected"),
    [
        ((7, 5), "auto", "fp16"),
        ((7, 5), "fp32", "fp32"),
        ((8, 0), "fp16", "fp16"),
        ((8, 9), "auto", "bf16"),  # binary compatible with sm_80
        ((9, 0), "auto", "bf16"),  # through compute_80's PTX
    ],
)
def test_gpu_precision_depends_on_the_capability_and_the_setting(capability, requested, expected, monkeypatch):
    mock_gpu(monkeypatch, capability)
    device_config = DeviceConfig.from_config(Config(precision=requested))
    assert (device_config.device.type, device_config.precision) == ("cuda", expected)


def test_a_cpu_without_bf16_defaults_to_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_fp16": True})
    assert DeviceConfig.from_config(Config(device="cpu")).precision == "fp32"


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16), ("fp32", torch.float32)]
)
def test_autocast_computes_in_the_requested_precision(precision, dtype, device):
    device_config = DeviceConfig.from_config(Config(device=device, precision=precision))
    matrix = torch.eye(2, device=device_config.device)
    with device_config.autocast():
        assert (matrix @ matrix).dtype == dtype
    assert device_config.create_scaler().is_enabled() == (precision == "fp16")
