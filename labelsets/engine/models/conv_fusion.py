"""Fuse batch norms and activations into the preceding convolutions, which saves passes over their outputs."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn

from .ops.export import is_exportable

# Each activation's function and oneDNN algorithm. The key is the class name, because timm defines a separate GELU.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], str]] = {
    "none": (lambda inputs: inputs, ""),
    "relu": (F.relu_, ""),
    "gelu": (F.gelu, "none"),
    "hardswish": (F.hardswish, ""),
}
HAS_ONEDNN = torch.backends.mkldnn.is_available()
ONEDNN_DTYPES = {torch.float32: HAS_ONEDNN, torch.bfloat16: HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()}

type DryRun = Callable[[nn.Module], list[Tensor]]


class FusedConv(nn.Conv2d):
    """A convolution with a constant weight scale and an activation. Without gradients on a CPU, it is one kernel."""

    scale: Tensor | None
    packed_weights: dict[torch.Size, Any] | None = None

    def __init__(self, *arguments: Any, activation: str = "none", **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.activation = activation
        self.register_buffer("scale", None)

    def forward(self, inputs: Tensor) -> Tensor:
        function, algorithm = ACTIVATIONS[self.activation]
        needs_gradient = torch.is_grad_enabled() and (inputs.requires_grad or self.weight.requires_grad)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
        has_kernel = inputs.device.type == "cpu" and ONEDNN_DTYPES.get(dtype)
        if needs_gradient or not has_kernel or torch.compiler.is_compiling() or is_exportable():
            return function(self._conv_forward(inputs, self._get_scaled_weight(), self.bias))
        # These operators have no public form in torch; its compiler emits them.
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        if (weight := (self.packed_weights or {}).get(inputs.shape)) is None:
            weight = self._get_scaled_weight().to(dtype)
            if self.packed_weights is not None:
                weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, inputs.shape)
                self.packed_weights = {inputs.shape: weight}
        arguments = inputs.to(dtype), weight, None if self.bias is None else self.bias.to(dtype)
        return torch.ops.mkldnn._convolution_pointwise(*arguments, *geometry, self.activation, [], algorithm)

    def _get_scaled_weight(self) -> Tensor:
        return self.weight if self.scale is None else self.weight * self.scale


@contextmanager
def cache_packed_weights(model: nn.Module) -> Iterator[None]:
    """Keep each convolution's weight in its kernel's layout. The weights must not change within the block."""
    convs = [module for module in model.modules() if isinstance(module, FusedConv)]
    try:
        for conv in convs:
            conv.packed_weights = {}
        yield
    finally:
        for conv in convs:
            conv.packed_weights = None


@torch.no_grad()
def fuse_modules(body: nn.Module, dry_run: DryRun) -> None:
    """Freeze the batch norms and layer scales of `body` into its convolutions, and then fuse its activations.

    The norm's scale remains a factor of the weight, so the gradient is the same as with the frozen norm.
    """
    for conv, name, norm in _find_fusable(body, dry_run, lambda m: isinstance(m, nn.BatchNorm2d) and m.affine):
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        shift = norm.bias + scale * ((0 if conv.bias is None else conv.bias) - norm.running_mean)
        conv.scale, conv.bias = scale[:, None, None, None], nn.Parameter(shift, requires_grad=False)
        body.set_submodule(name, getattr(norm, "act", nn.Identity()))  # timm's BatchNormAct2d includes the activation
    for block in body.modules():
        # ConvNeXt's layer scale is fp32, and would promote the residual stream to fp32.
        if isinstance(block, ConvNeXtBlock) and block.gamma is not None and isinstance(block.mlp.fc2, FusedConv):
            conv = block.mlp.fc2
            conv.scale = block.gamma.detach()[:, None, None, None].clone()
            conv.bias = None if conv.bias is None else nn.Parameter(conv.bias * block.gamma, requires_grad=False)
            block.gamma = None
    for conv, name, activation in _find_fusable(body, dry_run, _is_supported_activation):
        conv.activation = type(activation).__name__.lower()
        body.set_submodule(name, nn.Identity())


def _is_supported_activation(module: nn.Module) -> bool:
    return type(module).__name__.lower() in ACTIVATIONS and getattr(module, "approximate", "none") == "none"


def _find_fusable(body: nn.Module, dry_run: DryRun, predicate: Callable[..., bool]) -> list[tuple[FusedConv, str, Any]]:
    """Find the modules that satisfy `predicate`, run once, and are the only consumer of a convolution's output."""
    producers: dict[Any, FusedConv] = {}
    inputs: list[tuple[str, Any]] = []
    hooks = []
    for name, module in list(body.named_modules()):
        if type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str):
            body.set_submodule(name, module := _to_fused_conv(module))
        if isinstance(module, FusedConv):
            hooks.append(module.register_forward_hook(lambda conv, _, output: producers.update({output.grad_fn: conv})))
        elif predicate(module):
            hooks.append(module.register_forward_pre_hook(lambda _, x, name=name: inputs.append((name, x[0].grad_fn))))
    pending = [output.grad_fn for output in dry_run(body)]
    for hook in hooks:
        hook.remove()

    consumer_counts: Counter[Any] = Counter()
    while pending:
        node = pending.pop()
        consumer_counts[node] += 1
        if node is not None and consumer_counts[node] == 1:
            pending += [parent for parent, _ in node.next_functions]
    call_counts = Counter([name for name, _ in inputs] + list(producers.values()))
    return [
        (producers[node], name, body.get_submodule(name))
        for name, node in inputs
        if node in producers and consumer_counts[node] == call_counts[name] == call_counts[producers[node]] == 1
    ]


def _to_fused_conv(conv: nn.Conv2d) -> FusedConv:
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    fused = FusedConv(conv.in_channels, conv.out_channels, *geometry, device="meta")
    fused.weight, fused.bias = conv.weight, conv.bias
    return fused
