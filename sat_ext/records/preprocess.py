"""How a model's publisher brings a photo to the model's size."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

MAX_PIXELS = 8192 * 8192

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]


@dataclass(frozen=True)
class Preprocess:
    """Resize with Pillow, then cut out the centre, as torchvision, timm and Hugging Face do.

    Args:
        resize: The length of the shorter side, or the (height, width) to stretch to.
        crop: The (height, width) to cut out. An image that is smaller is padded with black.
        interpolation: The name of one of Pillow's filters.
        rounding: How half of an odd margin is rounded. torchvision and timm round it to the
            nearest "even" number, and Hugging Face's Pillow processors round it "down".
    """

    resize: int | tuple[int, int]
    crop: tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"
    rounding: Literal["even", "down"] = "even"

    def __post_init__(self) -> None:
        resize = as_size(self.resize, "resize")
        if not isinstance(self.resize, int):
            object.__setattr__(self, "resize", resize)
        if self.crop is not None:
            object.__setattr__(self, "crop", as_size(self.crop, "crop"))
        if self.interpolation not in get_args(Interpolation):
            names = ", ".join(get_args(Interpolation))
            raise ValueError(f"interpolation must be one of {names}, not {self.interpolation!r}")
        if self.rounding not in ("even", "down"):
            raise ValueError(f"rounding must be even or down, not {self.rounding!r}")

    @property
    def size(self) -> "InputSize | None":
        """The (height, width) of the result, unless that depends on the image."""
        sides = self.crop or self.resize
        if isinstance(sides, int):
            return None
        size = InputSize(sides)
        size.preprocess = self
        return size

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """The size of such an image before it is cropped."""
        if not isinstance(self.resize, int):
            return self.resize
        longer = int(self.resize * max(height, width) / min(height, width))
        size = (longer, self.resize) if width <= height else (self.resize, longer)
        return as_size(size, f"an image of {height}x{width}, once resized,")

    def offset(self, margin: int) -> int:
        """Where the crop begins along a side that is `margin` longer than it."""
        if self.rounding == "down":
            return margin // 2
        return round(margin / 2) if margin >= 0 else -(-margin // 2)

    def __str__(self) -> str:
        sides = self.resize if isinstance(self.resize, int) else "{}x{}".format(*self.resize)
        return f"resized to {sides} ({self.interpolation})" + " and cropped" * bool(self.crop)


class InputSize(tuple[int, int]):
    """A published model's (height, width), which also tells `load_data` how to get there."""

    preprocess: Preprocess


def as_size(size: Any, name: str = "size") -> tuple[int, int]:
    """(height, width) from itself or from one side."""
    sides = (size, size) if isinstance(size, int) else tuple(size)
    if len(sides) != 2 or not all(side == int(side) > 0 for side in sides):
        raise ValueError(f"{name} must be a positive height and width, not {size}")
    height, width = map(int, sides)
    if height * width > MAX_PIXELS:
        raise ValueError(f"{name} is {height}x{width}, over the limit of {MAX_PIXELS:,} pixels")
    return height, width
