"""Dividing a data set into a training and a test split that share no image."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from sat_ext.data.notices import notice
from sat_ext.records.data_options import DataOptions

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


def words(name: str) -> list[str]:
    """The words of a name such as `seg_train`, `trainLabels` or `JPEGImages`, in lower case."""
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+", name)
    return [word.lower() for word in found]


def role_in(name: str) -> str | None:
    """The split that a name mentions: "train", "val" or "test"."""
    return next((ROLES[word] for word in words(name) if word in ROLES), None)


def divide(
    parts: Mapping[str, Sequence[Example]],
    options: DataOptions,
    *,
    name: Callable[[Example], str],
    stratum: Callable[[Example], Hashable],
) -> tuple[list[Example], list[Example], str]:
    """Training and test examples from whichever of train, val and test exist, and which those are.

    Checkpoints know their data by a checksum, so neither the choice nor the order may ever change.
    """
    share, seed = options.held_out or 0.2, options.split_seed or 0

    def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
        # Ranking by a hash of the name moves few examples across when files are added later.
        def rank(example: Example) -> bytes:
            return hashlib.sha256(f"{seed}/{name(example)!a}".encode()).digest()

        strata = defaultdict(list)
        for example in examples:
            strata[stratum(example)].append(example)
        rest: list[Example] = []
        held: list[Example] = []
        for members in strata.values():
            # Rounding the running total keeps the overall share exact with many tiny classes.
            count = round((len(rest) + len(held) + len(members)) * share) - len(held)
            members.sort(key=rank)
            held += members[:count]
            rest += members[count:]
        if not held:
            held.append(rest.pop())
        # Shuffled, so that the first few examples are a fair sample and not one class.
        return sorted(rest, key=rank), sorted(held, key=rank)

    roles = [role for role in ("train", "val", "test") if parts.get(role)]
    train = list(parts[roles[0]])
    chosen = f"{share * 100:g}% held out with seed {seed}"
    if len(roles) == 1:
        (train, test), origin = hold_out(train), f"the test split is {chosen}"
    else:
        scored = roles[1] if options.validation else roles[-1]
        unused = "".join(f" ({role} is not used)" for role in roles[1:] if role != scored)
        test, origin = list(parts[scored]), f"its own {roles[0]} and {scored} splits{unused}"
    if options.validation and train and len(roles) < 3:
        (train, test), origin = hold_out(train), f"a validation split of {chosen} from training"
    if not train:
        raise ValueError("there are too few images for a training and a test split")
    return train, test, origin


def note_copies(copies: int, of: int) -> None:
    """Say that this many training images are left out, since the test split has them too."""
    if copies == of:
        raise ValueError("every training image is also a test image")
    if copies:
        notice(f"left out {copies} training images that are copies of test images")
