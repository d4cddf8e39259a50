"""Calling a user's model, and leaving it as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP, `DataParallel` and `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrap(inner)


def placement(model: nn.Module, x: Tensor) -> tuple[torch.device, torch.dtype]:
    """Where the model takes its input, and in which dtype: as `x`, if it has no weights."""
    tensors = chain(model.parameters(), model.buffers())
    first = next((tensor for tensor in tensors if tensor.is_floating_point()), x)
    return first.device, first.dtype


def device_of(model: nn.Module, data: object) -> torch.device:
    """Where to put `data` for the model. A model without weights runs where its data is."""
    first = data[0] if isinstance(data, tuple | list) and data else data
    return placement(model, first if isinstance(first, Tensor) else torch.empty(0))[0]


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode, clear of the caller's autocast and inference mode, and without gradients."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        # Through `train` for the models that override it, then exactly for those of mixed modes.
        model.train(modes[0][1])
        for module, mode in modes:
            if module.training != mode:
                module.training = mode


def own_input(model: nn.Module, x: Tensor) -> Tensor:
    """A plain copy for the model, since some normalise in place and some `view` activations."""
    return x.to(*placement(model, x), copy=True, memory_format=torch.contiguous_format)


def infer(model: nn.Module, x: Tensor, read: Callable[[Any], Any]) -> Any:
    """`read` of the output of the user's own model, in eval mode and in its own precision."""
    with evaluating(model, placement(model, x)[0]):
        return read(model(own_input(model, x)))


def rows_of(outputs: Any, rows: slice | Tensor) -> Any:
    """Some images' part of a tensor, or of each tensor in a model's tuple or dict of outputs."""
    return tree_map_only(Tensor, lambda tensor: tensor[rows] if tensor.ndim else tensor, outputs)


def flops(model: nn.Module, x: Tensor) -> int:
    """The arithmetic of the convolutions and matrix products in a forward pass."""
    from torch.utils.flop_counter import FlopCounterMode

    # Without gradients the counter fails on a view of a weight, and misses fused attention.
    with (
        evaluating(model, x.device),
        torch.enable_grad(),
        FlopCounterMode(display=False) as counter,
    ):
        model(own_input(model, x))
    return counter.get_total_flops()
