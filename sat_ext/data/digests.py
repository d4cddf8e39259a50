"""Telling whether two sets share images, without keeping the images."""

import torch
from torch import Tensor

from sat_ext.runtime.pixels import PixelSpace

_MIXER = 0x2545F4914F6CDD1D
_ELEMENTS_AT_ONCE = 1 << 20


def digests(x: Tensor, space: PixelSpace) -> Tensor:
    """An int64 for each image: a sum of its 16-bit pixels, with a scrambled weight for each place.

    Saved perturbations hold these. Rounding makes them the same on any device and in any space.
    """
    weights = torch.arange(1, x[0].numel() + 1, device=x.device) * _MIXER
    weights = (weights ^ weights >> 32) * _MIXER
    low, high = space.tensor_bounds(x)
    sums = []
    for part in x.split(max(_ELEMENTS_AT_ONCE // len(weights), 1)):
        levels = (part.float() - low) * (65535 / (high - low))
        sums.append((levels.round_().long().flatten(1) * weights).sum(1))
    return torch.cat(sums)
