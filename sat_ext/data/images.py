"""Reading one image or mask file. Every error names the file."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 8192 * 8192

# HEIC is listed so that such photos are reported as unreadable instead of passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".heic"),
}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}


class Header(NamedTuple):
    sides: tuple[int, int]
    """The shorter and the longer side: rotation by EXIF does not change them."""
    grey: bool
    fingerprint: tuple[int, int]
    """Equal for identical files, and seldom otherwise."""


def inspect(path: Path) -> Header:
    """Check a file without decoding it, unless it looks cut short."""
    with _open(path) as image, path.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        file.seek(max(0, length - 1024))
        tail = file.read()
        if _END_MARKERS.get(image.format or "", b"") not in tail:
            image.load()
        grey = image.mode in ("1", "L", "LA") or image.mode.startswith("I")
        return Header((min(image.size), max(image.size)), grey, (length, zlib.crc32(tail)))


def read_image(path: Path) -> "Image":
    """The picture as a viewer shows it: upright, on white, with 8 bits a channel."""
    from PIL import Image, ImageOps

    with _open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("floating-point pixels have no known range; save it with 8 bits")
        if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits, not scale.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image


def read_mask(path: Path) -> np.ndarray:
    """A mask's class numbers as uint8 [H, W]; for a palette image, its indices."""
    from PIL import ImageOps

    with _open(path) as stored:
        if stored.format == "JPEG":
            raise ValueError("JPEG blurs class numbers; save masks as PNG")
        mask = np.array(ImageOps.exif_transpose(stored))
        if mask.ndim == 3:
            if stored.mode != "LA" and (mask[..., :3] != mask[..., :1]).any():
                raise ValueError("the mask is in colour; save it as class numbers, or a palette")
            mask = mask[..., 0]
        if mask.min() < 0 or mask.max() > 255:
            raise ValueError(f"mask values must lie in 0..255, not {mask.min()}..{mask.max()}")
        return mask.astype(np.uint8)


def fit_image(image: "Image", shape: tuple[int, int, int], *, crop: bool) -> Tensor:
    """uint8 [C, H, W]: scaled to cover `shape` and cropped centrally, or else stretched to it."""
    from PIL import Image, ImageOps

    channels, height, width = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        method = Image.Resampling.BILINEAR
        size = (width, height)
        image = ImageOps.fit(image, size, method) if crop else image.resize(size, method)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def fit_mask(mask: np.ndarray, shape: tuple[int, int, int]) -> Tensor:
    """uint8 [H, W], stretched to `shape` without mixing classes."""
    from PIL import Image

    resized = Image.fromarray(mask).resize((shape[2], shape[1]), Image.Resampling.NEAREST)
    return torch.from_numpy(np.array(resized))


@contextmanager
def _open(path: Path) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path}: the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError(f"{path}: not a readable {', '.join(_FORMATS)} image") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
