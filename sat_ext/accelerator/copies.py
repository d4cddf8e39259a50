"""Copies of a model that may be traced, rewritten and cast without the user's noticing."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# ConvNeXt's layer scale starts at 1e-6; trained weights are far larger.
_NEARLY_ZERO = 1e-3


def private_copy(model: nn.Module, weight: Callable[[Tensor], Tensor] = Tensor.detach) -> nn.Module:
    """New modules around the user's own memory, so that the weights are always current.

    Its parameters, each `weight` of the user's, need no gradient. Other objects are shared.
    """
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, nn.Parameter):
            return copies.setdefault(id(value), nn.Parameter(weight(value), requires_grad=False))
        if isinstance(value, nn.Module):
            module = copies[id(value)] = object.__new__(type(value))
            vars(module).update(copied(vars(value)))
            vars(module).pop("_compiled_call_impl", None)  # It would call the user's module.
            return module
        if type(value) in (dict, OrderedDict):
            return type(value)((key, copied(item)) for key, item in value.items())
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        if type(value) is weakref.ref and id(value()) in copies:
            # An RNN that finds other weights than it remembers moves them to new memory.
            return weakref.ref(copies[id(value())])
        return value

    return copied(model)


def with_randomised_weights(model: nn.Module) -> nn.Module | None:
    """A copy with random values for the weights that are all zero or nearly, if there are any.

    Such a weight hides a whole branch from a check, until training moves it.
    """
    weights = [p for name, p in model.named_parameters() if not name.endswith("bias")]
    weights = [p for p in weights if p.is_floating_point() and p.numel()]
    if not weights:
        return None
    largest = torch.stack([torch.stack(p.aminmax()).abs().max().to(weights[0]) for p in weights])
    silent = {
        id(p) for p, size in zip(weights, largest.tolist(), strict=True) if size < _NEARLY_ZERO
    }
    generator = torch.Generator().manual_seed(0)

    def weight(p: Tensor) -> Tensor:
        if id(p) not in silent:
            return p.detach()
        inputs = p.shape[1:].numel()
        return torch.randn(p.shape, generator=generator, device="cpu").mul_(0.5 / inputs**0.5).to(p)

    return private_copy(model, weight) if silent else None
