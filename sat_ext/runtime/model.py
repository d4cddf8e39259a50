"""Calling a user's model, and leaving it as it was."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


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


def logits_of(output: Any) -> Tensor:
    """The logits [N, C, ...] in whatever a model returned."""
    if isinstance(output, Tensor):
        if output.ndim < 2 or output.shape[1] < 2:
            raise ValueError(
                f"the model must return logits [N, C, ...] with C >= 2, not {list(output.shape)}"
            )
        return output
    if getattr(output, "logits", None) is not None:
        return logits_of(output.logits)
    if isinstance(output, Mapping):
        keys = [key for key in ("logits", "out") if key in output] or list(output)
        if len(keys) != 1:
            raise ValueError(
                f"cannot tell which of the model's outputs {list(output)} are the logits: "
                "return them alone, or as 'logits' or 'out'"
            )
        return logits_of(output[keys[0]])
    if isinstance(output, tuple | list) and output:
        return logits_of(output[0])
    raise TypeError(f"the model returned {type(output).__name__}, which holds no logits")


def fit_to_labels(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Resize dense logits to `size`, the shape of one image's label."""
    if logits.shape[2:] == tuple(size):
        return logits
    if not size and logits.shape[2:].numel() == 1:
        return logits.flatten(1)
    if logits.ndim != len(size) + 2:
        raise ValueError(
            f"logits of shape {list(logits.shape[1:])} an image do not fit "
            f"labels of shape {list(size)} an image"
        )
    return F.interpolate(logits, size, mode=("linear", "bilinear", "trilinear")[len(size) - 1])


def own_input(model: nn.Module, x: Tensor) -> Tensor:
    """A plain copy for the model, since some normalise in place and some `view` activations."""
    return x.to(*placement(model, x), copy=True, memory_format=torch.contiguous_format)


def infer(model: nn.Module, x: Tensor) -> Tensor:
    """The logits of the user's own model, in eval mode and in its own precision."""
    with evaluating(model, placement(model, x)[0]):
        return logits_of(model(own_input(model, x)))
