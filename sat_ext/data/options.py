"""What the caller asks of every reader, and how a reader divides its examples."""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from sat_ext.data.classes import Classes

Example = TypeVar("Example")

ROLES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
"""The names that people give to splits."""


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `load_data`."""

    classes: Classes
    size: tuple[int, int] | None
    channels: int | None
    void: int | None
    held_out: float
    split_seed: int
    validation: bool
    memory: int

    def __post_init__(self) -> None:
        if not 0 < self.held_out < 1:
            raise ValueError(f"held_out must be a fraction between 0 and 1, not {self.held_out}")
        if self.channels not in (None, 1, 3):
            raise ValueError(f"channels must be 1 or 3, not {self.channels}")
        if self.size is not None and (len(self.size) != 2 or min(self.size) < 1):
            raise ValueError(f"size must be a positive height and width, not {self.size}")
        if isinstance(self.classes, str):
            raise TypeError("classes must be a list of names or a number, not one string")


def divide(
    parts: Mapping[str, Sequence[Example]],
    options: Options,
    *,
    name: Callable[[Example], str],
    stratum: Callable[[Example], Hashable],
    content: Callable[[Sequence[Example]], Sequence[Hashable]],
) -> tuple[list[Example], list[Example]]:
    """Training and test examples from whichever of train, val and test the data has.

    `content` gives each example a key that only copies of its image share.
    """

    def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
        # Ranking by a hash of the name moves few examples across when files are added later.
        def rank(example: Example) -> bytes:
            return hashlib.sha256(f"{options.split_seed}/{name(example)!a}".encode()).digest()

        strata = defaultdict(list)
        for example in examples:
            strata[stratum(example)].append(example)
        rest: list[Example] = []
        held: list[Example] = []
        for members in strata.values():
            # Rounding the running total keeps the overall share exact with many tiny classes.
            count = round((len(rest) + len(held) + len(members)) * options.held_out) - len(held)
            members.sort(key=rank)
            held += members[:count]
            rest += members[count:]
        if not held:
            held.append(rest.pop())
        # Shuffled, so that the first few examples are a fair sample and not one class.
        return sorted(rest, key=rank), sorted(held, key=rank)

    present = [list(parts[role]) for role in ("train", "val", "test") if parts.get(role)]
    train, test = (present[0], present[-1]) if len(present) > 1 else hold_out(present[0])
    if options.validation and train:
        train, test = (train, present[1]) if len(present) == 3 else hold_out(train)
    if not train:
        raise ValueError("there are too few images for a training and a test split")

    keys = content([*train, *test])
    scored = set(keys[len(train) :])
    kept = [example for example, key in zip(train, keys, strict=False) if key not in scored]
    if not kept:
        raise ValueError("every training image is also a test image")
    if len(kept) < len(train):
        warnings.warn(
            f"left out {len(train) - len(kept)} training images that are copies of test images",
            stacklevel=2,
        )
    return kept, test
