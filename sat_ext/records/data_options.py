"""The options of `load_data`, as one value that can be stored and passed on."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from numbers import Integral
from typing import Any, Literal

from sat_ext.records.preprocess import InputSize, Preprocess, as_size

MAX_CLASSES = 100_000
_MEMORY = 2 * 2**30


def _option(help: str, *, of_data: bool = True) -> Any:
    return field(default=None, metadata={"help": help, "of_data": of_data})


@dataclass(frozen=True)
class DataOptions:
    """How to read a data set. None stands for an option that was not given.

    Each field's metadata has its "help", and "of_data": whether it says something about the data
    itself, and so should stay the same from training a model to scoring it.
    """

    classes: int | tuple[str, ...] | None = _option(
        "The model's class names in the order of its outputs, or their number.", of_data=False
    )
    size: tuple[int, int] | None = _option(
        "The height and width to which images are brought.", of_data=False
    )
    channels: int | None = _option("The number of channels of an image.", of_data=False)
    preprocess: Preprocess | None = _option(  # noqa: RUF009
        "How the model's publisher resizes and crops images.", of_data=False
    )
    pixel_range: tuple[float, float] | None = _option(
        "The stored values of black and white, such as 0,4095. Pixels then keep their precision."
    )
    void: int | None = _option("The mask value of unlabelled pixels, besides 255.")
    first_class: int | None = _option(
        "The mask value of the first class; 0 by default. Lower values are unlabelled."
    )
    class_order: Literal["numeric", "text"] | None = _option(
        "How the model orders classes named by numbers: numeric (0, 1, 2, ...), or as text "
        "(0, 1, 10, ...), which is what torchvision's ImageFolder does."
    )
    image_column: str | None = _option("The column of a table that names the images.")
    label_column: str | None = _option(
        "The column of a table that holds the labels, or 'folder' to go by the folders' names."
    )
    held_out: float | None = _option(
        "The share of the images to test on, where the data has no test split; 0.2 by default."
    )
    split_seed: int | None = _option("The seed that chooses the held-out images; 0 by default.")
    validation: bool | None = _option(
        "Test on a validation split, and leave the real test split unused."
    )
    keep_copies: bool | None = _option(
        "Keep training images that are resized or re-saved copies of test images.", of_data=False
    )
    memory: int | None = _option(
        "Files that decode to at most this many bytes are held in memory; 2 GiB by default.",
        of_data=False,
    )

    def __post_init__(self) -> None:
        # With its classes too, the model is used as it was published, and is not trained anew.
        if isinstance(self.size, InputSize) and self.classes is not None:
            object.__setattr__(self, "preprocess", self.preprocess or self.size.preprocess)
        for name, convert in _CONVERSIONS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, convert(value))
        if self.held_out is not None and not 0 < self.held_out < 1:
            raise ValueError(f"held_out must be a fraction between 0 and 1, not {self.held_out}")
        if self.channels is not None and self.channels < 1:
            raise ValueError(f"channels must be positive, not {self.channels}")
        if self.first_class is not None and not 0 <= self.first_class < 255:
            raise ValueError(f"first_class must lie in 0..254, not {self.first_class}")
        if self.class_order not in (None, "numeric", "text"):
            raise ValueError(f"class_order must be numeric or text, not {self.class_order!r}")
        if self.size and self.preprocess and self.preprocess.size not in (None, self.size):
            raise ValueError(f"size is {self.size}, but preprocess gives {self.preprocess.size}")

    def given(self) -> dict[str, Any]:
        """The options that were given, fit for JSON and for `load_data(spec, **given)`."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def fits_in_memory(self, nbytes: int) -> bool:
        return nbytes <= (_MEMORY if self.memory is None else self.memory)


def _classes(classes: Any) -> int | tuple[str, ...]:
    if isinstance(classes, str):
        raise TypeError("classes must be a list of names or a number, not one string")
    if not isinstance(classes, Integral):
        return tuple(map(str, classes))
    if not 0 < int(classes) <= MAX_CLASSES:
        raise ValueError(f"classes must lie between 1 and the limit of {MAX_CLASSES:,}")
    return int(classes)


def _pixel_range(values: Any) -> tuple[float, float]:
    ends = (0, values) if isinstance(values, int | float) else tuple(values)
    if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
        raise ValueError(f"pixel_range must be (low, high) with low < high, not {values}")
    return float(ends[0]), float(ends[1])


_CONVERSIONS: dict[str, Any] = {
    "classes": _classes,
    "size": as_size,
    "preprocess": lambda value: Preprocess(**value) if isinstance(value, Mapping) else value,
    "pixel_range": _pixel_range,
}
