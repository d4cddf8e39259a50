"""Bringing an image and its mask to one size and number of channels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sat_ext.data.content import LUMA
from sat_ext.records.data_options import DataOptions
from sat_ext.records.preprocess import Preprocess


@dataclass(frozen=True)
class Fit:
    shape: tuple[int, int, int]
    preprocess: Preprocess | None
    """Without one, an image is scaled to cover `shape` and cropped centrally."""

    @classmethod
    def of(
        cls,
        options: DataOptions,
        channels: int,
        natural: Callable[[], tuple[int, int]],
        dense: bool,
    ) -> "Fit":
        """For images of `channels`, which keep their `natural()` size unless `options` differ."""
        wanted = options.channels or channels
        if wanted != channels and not {wanted, channels} <= {1, 3}:
            raise ValueError(f"cannot turn images of {channels} channel(s) into {wanted}")
        how = options.preprocess
        if how and how.size:
            return cls((wanted, *how.size), how)
        if how:  # A batch has one size, so the commonest image decides the longer side for all.
            size = options.size or how.resized(*natural())
            return cls((wanted, *size), Preprocess(size, None, how.interpolation))
        size = options.size or natural()
        return cls((wanted, *size), Preprocess(size) if dense else None)

    def image(self, pixels: np.ndarray) -> Tensor:
        """[C, H, W] from [H, W, C], of the same type: uint8, or fp32 in [0, 1]."""
        channels = self.shape[0]
        if not self.leaves_alone((pixels.shape[2], pixels.shape[0], pixels.shape[1])):
            if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
                image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
                pixels = np.atleast_3d(self._fitted(image.convert("L" if channels == 1 else "RGB")))
            else:  # Pillow holds floats, and more than three bands, only one band at a time.
                bands = [pixels @ LUMA] if channels < pixels.shape[2] else pixels.transpose(2, 0, 1)
                pixels = np.dstack([self._fitted(Image.fromarray(band)) for band in bands])
                pixels = pixels.repeat(channels // pixels.shape[2], 2)
                pixels = pixels if pixels.dtype == np.uint8 else pixels.clip(0, 1)
        return torch.from_numpy(np.array(pixels)).permute(2, 0, 1)

    def mask(self, mask: np.ndarray) -> Tensor:
        """uint8 [H, W], moved as its image is, without mixing classes."""
        # A crop pads with 0, which must come out as void: 255 + 1 is 0 in uint8.
        return torch.from_numpy(self._fitted(Image.fromarray(mask + 1), "nearest") - 1)

    def leaves_alone(self, shape: tuple[int, int, int]) -> bool:
        how = self.preprocess
        return shape == self.shape and (how is None or how.resized(*shape[1:]) == shape[1:])

    def _fitted(self, image: Image.Image, interpolation: str | None = None) -> np.ndarray:
        _, height, width = self.shape
        how = self.preprocess
        if how is None:
            if image.size != (width, height):
                image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
            return np.asarray(image)
        method = Image.Resampling[(interpolation or how.interpolation).upper()]
        image = image.resize(how.resized(image.height, image.width)[::-1], method)
        left, top = how.offset(image.width - width), how.offset(image.height - height)
        return np.asarray(image.crop((left, top, left + width, top + height)))
