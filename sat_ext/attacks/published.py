"""Perturbations as papers publish them: one bare array, with no word of its layout or units."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def read_published(path: Path) -> Tensor:
    """The array as [C, H, W] in pixel units. Nothing in the file is run."""
    try:
        if path.suffix.lower() == ".npy":
            delta = torch.from_numpy(np.load(path, allow_pickle=False).astype(np.float32))
        else:
            delta = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise nearly anything.
        raise ValueError(f"{path} is no plain array: {str(error).splitlines()[:1]}") from error
    if not isinstance(delta, Tensor):
        raise ValueError(f"{path} holds a {type(delta).__name__}, not one tensor")
    shape, delta = list(delta.shape), delta.detach().float()
    delta = delta[0] if delta.ndim == 4 and len(delta) == 1 else delta
    delta = delta[None] if delta.ndim == 2 else delta
    if delta.ndim != 3 or (len(delta) in (1, 3)) == (delta.shape[2] in (1, 3)):
        raise ValueError(f"{path} has the shape {shape}, not [C, H, W] or [H, W, C] with C 1 or 3")
    delta = (delta if len(delta) in (1, 3) else delta.permute(2, 0, 1)).contiguous()

    sizes = delta.abs().amax((1, 2))
    # One radius, divided by each channel's std, leaves the channels with different edges.
    at_edge = (delta.abs() > 0.999 * sizes.view(-1, 1, 1)).float().mean() > 0.1
    if (at_edge and sizes.max() > 1.005 * sizes.min()) or not sizes.max() <= 255:
        raise ValueError(
            f"{path} reaches {[round(size, 4) for size in sizes.tolist()]} in its channels, so it "
            "is not in pixel units. If it is for normalised images, multiply it by their std"
        )
    # No pixel in [0, 1] can change by more than 1, so larger numbers are grey levels.
    return delta / 255 if sizes.max() >= 1 else delta
