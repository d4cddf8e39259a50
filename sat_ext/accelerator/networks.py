"""Three ways to take a model's input gradient: as it is, under autocast, and frozen."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.accelerator import float16, frozen
from sat_ext.accelerator.frozen import CastWeights, FrozenLayer, Pass, Refolded, Stem
from sat_ext.accelerator.memory import after_running_out, joined
from sat_ext.accelerator.recurrent import differentiable_rnns

Objective = Callable[..., tuple[Tensor, Tensor]]
"""`objective(output, *per_image)` returns a tensor made from the output, and its gradient."""
Reader = Callable[[Any], Any]
"""From what a model returns to its output: a nest of tensors with one row an image."""

# Leaving out the images with no gradient costs a third of a backward pass, so it pays only
# if at most this share remains.
_LIVE_SHARE = 0.6


class Network:
    """The user's model itself."""

    path = "original"
    sums_heaps = False

    def __init__(self, module: nn.Module, read: Reader, dtype: torch.dtype) -> None:
        self.module, self.read = module, read
        self.dtype = dtype
        self.chunk_elements: int | None = None
        """About how many input elements go through at once; all of them by default."""
        self.scale: Tensor | None = None
        """In float16, the size to which the gradient by the output is brought."""
        self._rnns = differentiable_rnns(module)

    @property
    def reasons(self) -> list[str]:
        """Why parts of it run more slowly than they might."""
        return []

    def ready(self) -> AbstractContextManager[None]:
        """Within this block it computes with the user's weights as they are now."""
        return nullcontext()

    def gradient(
        self, x: Tensor, labels: tuple[Tensor, ...], objective: Objective, sharedness: int = 1
    ) -> tuple[Tensor, int]:
        """The input gradient, and `group`: each row is already the sum over that many images."""
        heap = sharedness if self.sums_heaps else 1
        return self._in_passes(partial(self._pass_gradient, objective), heap, x, *labels)

    def gradient_of(
        self, rows: Tensor, x: Tensor, labels: tuple[Tensor, ...], objective: Objective
    ) -> Tensor:
        """The input gradient of the images `rows`, and zero for the others, which are not run."""
        grad = torch.zeros_like(x)
        if len(rows):
            grad[rows] = self.gradient(x[rows], tuple(t[rows] for t in labels), objective)[0]
        return grad

    def output(self, x: Tensor) -> Any:
        def one_pass(group: int, part: Tensor) -> Any:
            output = self.read(self._forward(part, Pass(len(part), part)))
            return float16.widened(output) if self.scale is not None else output

        return self._in_passes(one_pass, 1, x)[0]

    def _in_passes(
        self, function: Callable[..., Any], heap: int, x: Tensor, *labels: Tensor
    ) -> tuple[Any, int]:
        """The joined results of `function(group, x, *labels)` on parts that fit, and the group."""
        while True:
            size, group = self._chunking(x, heap)
            try:
                parts = zip(*(tensor.split(size) for tensor in (x, *labels)), strict=True)
                return joined([function(group, *part) for part in parts]), group
            except RuntimeError as error:
                if (smaller := after_running_out(error, x, size)) < size:
                    self.chunk_elements = smaller * x[0].numel()

    def _chunking(self, x: Tensor, heap: int) -> tuple[int, int]:
        """The images of a pass, about as many in each, and a group that divides pass and heap."""
        if self.chunk_elements is None or x.numel() <= self.chunk_elements:
            return max(len(x), 1), heap
        limit = max(self.chunk_elements // x[0].numel(), 1)
        group = next(n for n in range(min(heap, limit), 0, -1) if heap % n == 0)
        chunks = math.ceil(len(x) / (limit // group * group))
        return math.ceil(len(x) / (chunks * group)) * group, group

    def _pass_gradient(
        self, objective: Objective, group: int, x: Tensor, *labels: Tensor
    ) -> Tensor:
        state = Pass(len(x), x[: math.ceil(len(x) / group)].detach().requires_grad_(), group)
        with torch.enable_grad():
            with self._rnns() if x.is_cuda else nullcontext():
                output = self.read(self._forward(x, state))
            if self.scale is not None:
                return float16.scaled_gradient(
                    lambda wide: objective(wide, *labels), output, state.source, group, self.scale
                )
            output, direction = objective(output, *labels)
        alive = output.requires_grad
        if alive and x.is_cpu and direction.ndim in (1, 2) and len(direction) == len(x):
            # An image past the loss's cap has no gradient. A GPU could not tell without waiting.
            live = direction.reshape(len(x), -1).any(1).nonzero()[:, 0]
            alive = len(live) > 0
            state.live = live if len(live) <= _LIVE_SHARE * len(x) else None
        if not alive:
            return torch.zeros_like(state.source)
        return torch.autograd.grad(output, state.source, direction, materialize_grads=True)[0]

    def _forward(self, x: Tensor, state: Pass) -> object:
        return self.module(state.source.to(self.dtype, copy=True))


class Autocast(Network):
    """The model's own code on a private copy, whose weights are cast and laid out once a call."""

    path = "autocast"

    def __init__(self, module: nn.Module, read: Reader, layout: torch.memory_format) -> None:
        super().__init__(module, read, torch.float32)
        self._layout = layout
        self._parts: list[Refolded] = [CastWeights(module, layout)]

    @contextmanager
    def ready(self) -> Iterator[None]:
        try:
            frozen.refold(self._parts, self.dtype)
            yield
        finally:  # The folded weights would add to the peak of a training pass.
            for part in self._parts:
                part.release()

    def _forward(self, x: Tensor, state: Pass) -> object:
        with self._precision(x):
            return self.module(self._own_copy(state.source))

    def _own_copy(self, x: Tensor) -> Tensor:
        """The model may change its input in place."""
        return x.clone(memory_format=self._layout_of(x))

    def _layout_of(self, tensor: Tensor) -> torch.memory_format:
        return self._layout if tensor.ndim == 4 else torch.contiguous_format

    def _precision(self, x: Tensor) -> torch.autocast:
        reduced = self.dtype != torch.float32
        # The cache would outlive a graph capture, or the call inside a caller's own autocast.
        return torch.autocast(
            x.device.type, self.dtype if reduced else None, reduced, cache_enabled=False
        )


class Frozen(Autocast):
    """The model traced, with its convolutions folded and fused; the rest runs under autocast."""

    path = "frozen"

    def __init__(self, module: nn.Module, read: Reader, x: Tensor) -> None:
        super().__init__(frozen.freeze(module, x), read, torch.channels_last)
        self._layers = [layer for layer in self.module.children() if isinstance(layer, FrozenLayer)]
        self.sums_heaps = any(isinstance(layer, Stem) for layer in self._layers)
        self._parts += self._layers

    @property
    def reasons(self) -> list[str]:
        return frozen.unfused(self._layers, self.dtype)

    def _forward(self, x: Tensor, state: Pass) -> object:
        with self._precision(x):
            return self.module(x if self.sums_heaps else self._own_copy(state.source), state)
