"""What a Hugging Face image processor does, found by running it.

Each family of models gives its own meaning to settings such as `size` and `crop_pct`. So the
settings only suggest readings, and the one that gives the processor's own pixels is taken.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sat_ext.data.fitting import Fit
from sat_ext.records.preprocess import Preprocess

Statistic = tuple[float, ...]


def read_processor(
    spec: str, processor: Any, channels: int
) -> tuple[Preprocess | None, Statistic, Statistic]:
    """How the processor resizes and crops, and the mean and std by which it normalises."""

    def process(pixels: np.ndarray) -> Tensor:
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        return processor(images=image, return_tensors="pt")["pixel_values"][0].double()

    # A wide and a tall image of noise, in which a shift by one pixel changes everything.
    shapes = (83, 131, channels), (120, 97, channels)
    probes = [np.random.default_rng(0).integers(256, size=s, dtype=np.uint8) for s in shapes]
    black, white = (process(np.full_like(probes[0], level)).mean((1, 2)) for level in (0, 255))
    std = 1 / (white - black)
    mean = -black * std
    expected = [(process(probe) * std[:, None, None] + mean[:, None, None]) for probe in probes]

    def reproduces(how: Preprocess | None, probe: np.ndarray, wanted: Tensor) -> bool:
        height, width = (
            probe.shape[:2] if how is None else how.size or how.resized(*probe.shape[:2])
        )
        found = Fit((channels, height, width), how).image(probe)
        # Pillow and torchvision round differently, by less than a grey level on average.
        return found.shape == wanted.shape and bool((found - 255 * wanted).abs().mean() < 1)

    for how in _readings(processor, expected[0].shape[1:]):
        if all(reproduces(how, *pair) for pair in zip(probes, expected, strict=True)):
            return how, _rounded(mean), _rounded(std)
    raise ValueError(
        f"{spec}: its {type(processor).__name__} does more than resize, crop and normalise, which "
        "is not supported: load it with transformers, and pass its images to the Python functions"
    )


def _readings(processor: Any, result: torch.Size) -> Iterator[Preprocess | None]:
    yield None
    size = {key: value for key, value in dict(processor.size or {}).items() if value}
    resample = Image.Resampling.BILINEAR if processor.resample is None else processor.resample
    interpolation: Any = Image.Resampling(resample).name.lower()
    crop = result[0], result[1]
    yield Preprocess(crop, None, interpolation)
    # ConvNeXt and PoolFormer resize to `size / crop_pct`, and LeViT does so without saying it.
    for share in (1, getattr(processor, "crop_pct", None) or 224 / 256):
        sides = {key: int(value / share) for key, value in size.items()}
        if resize := sides.get("shortest_edge"):
            yield Preprocess(resize, None, interpolation)
            yield Preprocess(resize, crop, interpolation, "down")
        elif "height" in sides:
            yield Preprocess((sides["height"], sides["width"]), crop, interpolation, "down")


def _rounded(statistic: Tensor) -> Statistic:
    """Without the rounding error of float32, which would turn 0.485 into 0.48500001."""
    return tuple(float(f"{value:.6g}") + 0.0 for value in statistic.tolist())
