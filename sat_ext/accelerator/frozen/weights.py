"""Remaking a model's folded and cast weights from the user's current ones, all in one call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from sat_ext.ops.fold import Fold, fold

_CAST_ONCE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)


class Refolded:
    """A part of a model that runs on tensors which `refold` makes from the user's weights."""

    dtype: torch.dtype

    def folds(self) -> list[Fold]:
        """The layers to fold, so that it can run in `dtype`."""
        raise NotImplementedError

    def hold(self, *tensors: Any) -> None:
        """Take the results: for each of `folds` a weight, and then a bias or None."""
        raise NotImplementedError

    def release(self) -> None:
        """Let go of the results, if they are large."""


def refold(parts: Sequence[Refolded], dtype: torch.dtype) -> None:
    """Make the parts ready to run in `dtype`, on the user's weights as they are now."""
    for part in parts:
        part.dtype = dtype
    needs = [part.folds() for part in parts]
    results = iter(fold([item for items in needs for item in items]))
    for part, items in zip(parts, needs, strict=True):
        part.hold(*[tensor for _ in items for tensor in next(results)])


class CastWeights(Refolded):
    """The layers of a private copy whose weights autocast would cast again in every pass."""

    def __init__(self, module: nn.Module, layout: torch.memory_format) -> None:
        self._layout = layout
        self._places = [
            (layer._parameters, name, weight)
            for layer in module.modules()
            if type(layer) in _CAST_ONCE
            for name, weight in layer.named_parameters(recurse=False)
            if name in ("weight", "bias")
        ]

    def folds(self) -> list[Fold]:
        layouts = {4: self._layout}
        return [
            Fold(weight, self.dtype, layout=layouts.get(weight.ndim, torch.contiguous_format))
            for _, _, weight in self._places
        ]

    def hold(self, *tensors: Any) -> None:
        for (parameters, name, _), cast in zip(self._places, tensors[::2], strict=True):
            parameters[name] = nn.Parameter(cast, requires_grad=False)

    def release(self) -> None:
        for parameters, name, weight in self._places:
            parameters[name] = weight
