"""Capture a step's forward and backward passes as a CUDA graph, once per batch shape, and replay it.

A small batch occupies a GPU for less time than Python takes to launch its kernels.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache, wraps
from typing import Any, Self

import torch
from torch import Tensor

MAX_GRAPHS = 256  # each graph keeps a copy of its batch

_captured_constants: list[list[Any]] = []  # one list while a graph is being captured


@dataclass(kw_only=True)
class TensorBatch:
    """Tensors, possibly in nested batches, that move between devices together."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        changes: dict[str, Any] = {name: function(v) for name, v in vars(self).items() if isinstance(v, Tensor)}
        changes |= {name: v.map(function) for name, v in vars(self).items() if isinstance(v, TensorBatch)}
        return replace(self, **changes)

    def list_tensors(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        for value in vars(self).values():
            tensors += value.list_tensors() if isinstance(value, TensorBatch) else [value] * isinstance(value, Tensor)
        return tensors

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return self.map(Tensor.pin_memory)


def cache_constant[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache tensors that are built on the host. A graph keeps a reference to those it reads, as the cache evicts."""
    cached_function = lru_cache(maxsize=64)(function)

    @wraps(function)
    def get_constant(*arguments: Hashable) -> Any:
        value = (function if torch.compiler.is_exporting() else cached_function)(*arguments)  # export's are fake
        for constants in _captured_constants:
            constants.append(value)
        return value

    return get_constant  # type: ignore[return-value]


@dataclass(frozen=True)
class CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: dict[str, Tensor]
    constants: list[Any]


class CudaGraphRunner[B: TensorBatch]:
    """Wraps `forward_backward`, which must not synchronize with the host and must accumulate gradients in place."""

    def __init__(self, forward_backward: Callable[[B], dict[str, Tensor]]) -> None:
        self.forward_backward = forward_backward
        self.stream, self.memory_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.graphs: dict[Hashable, CapturedGraph] = {}

    def __call__(self, batch: B) -> dict[str, Tensor]:
        inputs = batch.list_tensors()
        shapes = tuple(tensor.shape for tensor in inputs)
        if captured := self.graphs.get(shapes):
            for static_input, tensor in zip(captured.inputs, inputs, strict=True):
                static_input.copy_(tensor)
            captured.graph.replay()
            # The graphs share one memory pool, so the next replay may overwrite the outputs.
            return {name: value.clone() for name, value in captured.outputs.items()}
        metrics = self.forward_backward(batch)  # capturing executes nothing, and needs the kernels to be selected
        if len(self.graphs) < MAX_GRAPHS:
            self.graphs[shapes] = self.capture_graph(batch.map(Tensor.clone))
        return metrics

    def capture_graph(self, batch: B) -> CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        _captured_constants.append([])
        try:
            # `torch.cuda.graph` would empty the allocator's cache at every capture.
            with torch.cuda.stream(self.stream):
                graph.capture_begin(self.memory_pool, capture_error_mode="thread_local")  # a loader thread pins memory
                try:
                    outputs = self.forward_backward(batch)
                finally:
                    graph.capture_end()
        finally:
            constants = _captured_constants.pop()
        return CapturedGraph(graph, batch.list_tensors(), outputs, constants)
