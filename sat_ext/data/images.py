"""Reading one image or mask file. Every error names the file."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor

from sat_ext.data.depth import scaled, unknown_range
from sat_ext.data.fitting import Fit
from sat_ext.records.preprocess import MAX_PIXELS, Preprocess

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}
_PACK_IT = "put the images in an .npz archive, which takes any bands and any depth"


class Header(NamedTuple):
    sides: tuple[int, int]
    """The shorter and the longer side: rotation by EXIF does not change them."""
    grey: bool
    deep: bool
    """Whether a channel has more than 8 bits."""
    fingerprint: tuple[int, int]
    """Equal for identical files, and seldom otherwise."""


def inspect(path: Path) -> Header:
    """Check a file without decoding it, unless it looks cut short."""
    with _open(path) as image, path.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        file.seek(max(0, length - 1024))
        tail = file.read()
        deep = _deep_grey(image) or _deep_colour(image)
        if image.format == "TIFF":
            _require_one_picture(image)
        if _END_MARKERS.get(image.format or "", b"") not in tail:
            image.load()
        sides = min(image.size), max(image.size)
        return Header(sides, _grey(image), deep, (length, zlib.crc32(tail)))


def read_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, on white, grey or RGB, with 8 bits a channel."""
    with _open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if _deep_grey(image):  # Pillow's own conversion would clip 16 bits, not scale them.
            values = np.asarray(image)
            if image.mode == "F" or values.min() < 0 or values.max() > 65535:
                raise unknown_range("the image", values)
            return Image.fromarray((values >> 8).astype(np.uint8))
        mode = "L" if _grey(image) else "RGB"
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)


def read_pixels(path: Path, pixel_range: tuple[float, float] | None = None) -> np.ndarray:
    """[H, W, C]: `read_image` as uint8, or with a `pixel_range` every bit, as fp32 in [0, 1]."""
    if pixel_range is None:
        return np.atleast_3d(np.asarray(read_image(path)))
    with _open(path) as image:
        if _deep_colour(image):
            raise ValueError(f"only 8 of its 16 bits of colour can be decoded; {_PACK_IT}")
        deep = np.asarray(ImageOps.exif_transpose(image)) if _deep_grey(image) else None
    return scaled(str(path), read_pixels(path) if deep is None else deep[..., None], pixel_range)


def upright_size(path: Path) -> tuple[int, int]:
    """(height, width), as a viewer shows the image."""
    with _open(path) as image:
        return ImageOps.exif_transpose(image).size[::-1]


def peak(path: Path) -> float:
    """The brightest value in an image of more than 8 bits."""
    with _open(path) as image:
        if _deep_grey(image):
            return float(np.asarray(image).max())
        return float(np.asarray(image.convert("RGB")).max()) * 256


def read_mask(path: Path) -> np.ndarray:
    """A mask's class numbers as uint8 [H, W]; for a palette image, its indices."""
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


def fit_mask(mask: np.ndarray, shape: tuple[int, int, int]) -> Tensor:
    """uint8 [H, W], stretched to `shape` without mixing classes."""
    return Fit(shape, Preprocess(shape[1:])).mask(mask)


def mask_encoding(path: Path) -> tuple[bool, list[int]]:
    """Whether a mask has one bit a pixel, and its palette's channels, if it has one."""
    with _open(path) as image:
        return image.mode == "1", (image.getpalette() or []) if image.mode == "P" else []


def _deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA") or _deep_grey(image)


def _deep_colour(image: Image.Image) -> bool:
    """Pillow opens these as 8 bits; only the format of their rows, such as RGB;16B, tells."""
    tiles = getattr(image, "tile", ())
    wide = image.format in ("PNG", "TIFF") and any(";16" in str(tile.args) for tile in tiles)
    return wide and not _deep_grey(image)


def _require_one_picture(image: Image.Image) -> None:
    """Refuse a TIFF of measurements, whose further bands Pillow would drop or take for alpha."""
    assert isinstance(image, TiffImagePlugin.TiffImageFile)
    bands, size = image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1), image.size
    extra = bands - len(image.getbands())
    if "A" in image.getbands():  # Real transparency is all or nothing almost everywhere.
        extra += np.isin(np.asarray(image.getchannel("A")), (0, 255)).mean() < 0.5
    if extra > 0 or "X" in image.getbands():
        raise ValueError(f"the TIFF has {bands} bands, which are not grey or RGB; {_PACK_IT}")
    if image.is_animated:
        image.seek(1)
        if image.size == size:  # A smaller page is only a preview of the first.
            raise ValueError(f"the TIFF has {image.n_frames} pages or bands; {_PACK_IT}")
        image.seek(0)


def _why_unreadable(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(16)
        if len(header) == 16 and header.startswith(tuple(TiffImagePlugin.PREFIXES)):
            tags = TiffImagePlugin.ImageFileDirectory_v2(header[: 16 if header[2] == 43 else 8])
            file.seek(tags.next)
            tags.load(file)
            if (bands := tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)) > 1:
                return f"the TIFF has {bands} bands, in a form that is no picture; {_PACK_IT}"
    return f"not a readable {', '.join(_FORMATS)} image"


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path}: the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError(f"{path}: {_why_unreadable(path)}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
