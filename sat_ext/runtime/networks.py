"""Three ways to take a model's input gradient: as it is, under autocast, and frozen."""

import copy
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, fx, nn

from sat_ext.runtime.frozen import FusedConv, Pass, freeze
from sat_ext.runtime.frozen.layers import Stem
from sat_ext.runtime.model import logits_of

Pull = Callable[..., tuple[Tensor, Tensor]]
"""From logits and per-image tensors to a function of those logits, and the loss's gradient there."""

_CAST_ONCE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)
# Picking out the live images costs about a fifth of a backward pass.
_LIVE_SHARE = 0.75


class Network:
    """The user's model itself."""

    path = "original"
    sums_heaps = False

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.module = module
        self.dtype = dtype
        self.chunk_elements: int | None = None
        """How many input elements go through at once; all of them by default."""
        self.classes: int | None = None
        """Known once it has run."""

    def refresh(self) -> None:
        """Take up the user's weights as they are now."""

    def gradient(
        self, x: Tensor, labels: tuple[Tensor, ...], pull: Pull, sharedness: int = 1
    ) -> tuple[Tensor, int]:
        """The input gradient, and `group`: each row is already the sum over that many images."""
        size = len(x) if self.chunk_elements is None else self.chunk_elements // x[0].numel()
        group = sharedness if self.sums_heaps else 1
        if size < len(x):
            group = _largest_divisor(group, max(size, 1))
            size = max(size // group, 1) * group
        chunks = zip(*(tensor.split(size) for tensor in (x, *labels)), strict=True)
        grads = [self._chunk_gradient(pull, group, *chunk) for chunk in chunks]
        return grads[0] if len(grads) == 1 else torch.cat(grads), group

    def logits(self, x: Tensor) -> Tensor:
        size = len(x) if self.chunk_elements is None else self.chunk_elements // x[0].numel()
        chunks = x.split(max(size, 1))
        return torch.cat([logits_of(self._forward(chunk, Pass(chunk))) for chunk in chunks])

    def _chunk_gradient(self, pull: Pull, group: int, x: Tensor, *labels: Tensor) -> Tensor:
        state = Pass(x[: -(-len(x) // group)].detach().requires_grad_(), group)
        with torch.enable_grad():
            logits = logits_of(self._forward(x, state))
            self.classes = logits.shape[1]
            output, direction = pull(logits, *labels)
        alive = output.requires_grad
        if alive and x.is_cpu:
            # An image past the loss's cap has no gradient. A GPU could not tell without waiting.
            live = direction.flatten(1).any(1).nonzero()[:, 0]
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

    def __init__(self, module: nn.Module, layout: torch.memory_format) -> None:
        super().__init__(module, torch.float32)
        self._layout = layout
        self._weights = [
            (layer, name, weight)
            for layer in module.modules()
            if type(layer) in _CAST_ONCE
            for name, weight in layer.named_parameters(recurse=False)
        ]

    def refresh(self) -> None:
        for layer, name, weight in self._weights:
            cast = weight.detach().to(self.dtype, memory_format=self._layout_of(weight))
            layer._parameters[name] = nn.Parameter(cast, requires_grad=False)

    def _forward(self, x: Tensor, state: Pass) -> object:
        with self._precision(x):
            return self.module(state.source.clone(memory_format=self._layout_of(x)))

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

    def __init__(self, module: nn.Module, x: Tensor) -> None:
        traced: fx.GraphModule = freeze(module, x)
        super().__init__(traced, torch.channels_last)
        self._layers = [layer for layer in traced.children() if isinstance(layer, FusedConv)]
        self.sums_heaps = any(isinstance(layer, Stem) for layer in self._layers)

    def refresh(self) -> None:
        super().refresh()
        for layer in self._layers:
            layer.refresh(self.dtype)

    def _forward(self, x: Tensor, state: Pass) -> object:
        if not self.sums_heaps:
            x = state.source.clone(memory_format=self._layout_of(x))
        with self._precision(x):
            return self.module(x, state)


def private_copy(model: nn.Module) -> nn.Module:
    """New modules around the user's own tensors, so that the weights are always current."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    tensors = chain(model.parameters(), model.buffers(), filter(torch.is_tensor, attributes))
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


def _largest_divisor(number: int, limit: int) -> int:
    return next(n for n in range(min(number, limit), 0, -1) if number % n == 0)
