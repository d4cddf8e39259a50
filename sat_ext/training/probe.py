"""Finding out, before any long work, whether a model trains and how fast it may."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from sat_ext.accelerator import has_fast_bfloat16
from sat_ext.tasks import Task


@dataclass(frozen=True)
class Mode:
    """How the training pass runs."""

    bf16: bool
    layout: torch.memory_format
    unused_parameters: bool = False
    """The logits do not depend on every parameter, as with an auxiliary head."""


def autocast(device: torch.device, bf16: bool) -> torch.autocast:
    # The cache of cast weights would outlive a graph capture.
    return torch.autocast(device.type, torch.bfloat16, bf16, cache_enabled=False)


def probe(model: nn.Module, x: Tensor, y: Tensor, classes: int, precision: str, task: Task) -> Mode:
    """The fastest mode in which a copy of `model` gets through a pass over the images `x`."""
    trained = [p for p in model.parameters() if p.requires_grad]
    if not trained or any(p.dtype != torch.float32 for p in trained):
        raise ValueError("the model needs parameters to train, all of them in float32")
    precisions = [precision == "bf16"]
    if precision == "auto" and has_fast_bfloat16(x.device):
        precisions.insert(0, True)
    layouts = [torch.channels_last, torch.contiguous_format]
    if x.is_cpu and any(map(_crashes_channels_last, model.modules())):
        layouts.remove(torch.channels_last)
    for bf16 in precisions:
        for layout in layouts:
            try:
                return _try(copy.deepcopy(model), x, y, classes, task, Mode(bf16, layout))
            except (RuntimeError, TypeError, AssertionError) as error:
                failure = error
    reason = str(failure).strip().partition("\n")[0]
    raise ValueError(f"the model fails on images of {list(x.shape[1:])}: {reason}") from failure


def _crashes_channels_last(layer: nn.Module) -> bool:
    """With AVX2, torch 2.14 aborts in the weight gradient of a narrow, strided 1x1 convolution."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 8


def lay_out(model: nn.Module, layout: torch.memory_format) -> None:
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=layout, copy=True)


def _try(model: nn.Module, x: Tensor, y: Tensor, classes: int, task: Task, mode: Mode) -> Mode:
    lay_out(model.train(), mode.layout)
    model.zero_grad()
    with torch.enable_grad(), autocast(x.device, mode.bf16):
        output = task.read(model(x.clone(memory_format=mode.layout)))
        if (found := task.classes(output) or classes) < classes:
            raise ValueError(f"the data has {classes} classes, but the model only {found}")
        total = task.loss(output, y).sum()
    total.backward()
    unused = any(p.requires_grad and p.grad is None for p in model.parameters())
    return replace(mode, unused_parameters=unused)
