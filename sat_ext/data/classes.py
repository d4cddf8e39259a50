"""Matching a data set's classes to a model's, by name."""

import difflib
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files

import numpy as np

from sat_ext.data.splits import VOID

Classes = int | Sequence[str] | None
"""A model's classes: their names in the order of its outputs, or only their number."""


@cache
def imagenet_classes(subset: bool = False) -> tuple[str, ...]:
    """ImageNet's 1,000 WordNet ids in the order that models use, or the 200 of Tiny ImageNet."""
    name = "imagenet200_wnids.txt" if subset else "imagenet_wnids.txt"
    return tuple((files("sat_ext.data") / "assets" / name).read_text().split())


def display_names(names: Sequence[str]) -> tuple[str, ...]:
    """`names` for people to read: ImageNet's WordNet ids become words."""
    if set(names).isdisjoint(imagenet_classes()):
        return tuple(names)
    from torchvision.models import ResNet18_Weights

    words = dict(zip(imagenet_classes(), ResNet18_Weights.DEFAULT.meta["categories"], strict=True))
    return tuple(words.get(name, name) for name in names)


def numbered(count: int) -> tuple[str, ...]:
    """The names of classes that have none."""
    return tuple(map(str, range(count)))


def is_numbered(names: Sequence[str]) -> bool:
    return tuple(names) == numbered(len(names))


def sort_names(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct names in alphabetical order, or in numerical order if all are numbers."""
    distinct = sorted(set(names))
    return tuple(sorted(distinct, key=int) if all(map(str.isdecimal, distinct)) else distinct)


def find_names(names: Sequence[str], among: Sequence[str]) -> list[int | None]:
    """Where each name stands in `among`. Case and word separators only settle a tie."""
    exact = {name: index for index, name in enumerate(among)}
    if all(name in exact for name in names):
        return [exact[name] for name in names]
    loose: dict[str, int | None] = {}
    for index, name in enumerate(display_names(among)):
        loose[_plain(name)] = None if _plain(name) in loose else index
    found = [exact.get(name, loose.get(_plain(name))) for name in names]
    claims = Counter(found)
    return [
        index if name in exact or claims[index] == 1 else None
        for name, index in zip(names, found, strict=True)
    ]


def match_classes(
    names: Sequence[str], classes: Classes, *, ordered: bool
) -> tuple[tuple[str, ...], list[int]]:
    """The names of the model's classes, and the model's label for each of the data's `names`.

    `ordered` says that the data itself fixes the order of `names`, which folders do not.
    """
    if classes is None:
        return tuple(names), list(range(len(names)))
    known = numbered(classes) if isinstance(classes, int) else tuple(classes)
    if is_numbered(known) and len(known) == 1000 and set(names) <= set(imagenet_classes()):
        known = imagenet_classes()
    numbers = all(map(str.isdecimal, names))
    found = find_names(names, known)
    if None not in found:
        return known, [index for index in found if index is not None]
    named_by_numbers = all(map(str.isdecimal, known)) and not is_numbered(known)
    if numbers and not named_by_numbers and max(map(int, names)) < len(known):
        return known, [int(name) for name in names]
    if is_numbered(known) and len(known) == len(names):
        if not ordered:
            warnings.warn(
                f"the model's classes have no names: taking them to be the {len(names)} class "
                f"folders in sorted order, from {names[0]!r} to {names[-1]!r}",
                stacklevel=2,
            )
        return tuple(names), list(range(len(names)))

    if numbers and not named_by_numbers:
        raise ValueError(
            f"the data has label {max(map(int, names))}, but the model has {len(known)} classes"
        )
    if is_numbered(known):
        raise ValueError(
            f"the data has {len(names)} named classes and the model {len(known)} unnamed ones: "
            "give the model's class names, in the order of its outputs"
        )
    stray = names[found.index(None)]
    nearest = difflib.get_close_matches(stray, known, n=1)
    hint = f" (the nearest is {nearest[0]!r})" if nearest else ""
    raise ValueError(f"class {stray!r} is not one of the model's {len(known)} classes{hint}")


def mask_table(
    values: Mapping[int, object], names: Sequence[str] | None, classes: Classes, void: int | None
) -> tuple[tuple[str, ...], np.ndarray]:
    """The class names, and the label of each mask value in 0..255: -1 where it has none.

    `values` has the values that occur, each with a file or array that holds it. `names` are the
    data's own, if it has any.
    """
    black_and_white = void is None and set(values) == {0, 255}
    ignored = {VOID} if void is None else {VOID, void}
    used = sorted(set(values) - ignored)
    if names is not None:
        names = names[:-1] if void == len(names) - 1 else names
        count = len(names)
    elif classes is not None:
        count = classes if isinstance(classes, int) else len(classes)
    else:
        count = 2 if black_and_white else max(used, default=0) + 1
    if used and used[-1] >= count:
        raise ValueError(
            f"{values[used[-1]]}: mask value {used[-1]} is not one of the {count} classes; "
            f"if it marks unlabelled pixels, set void to {used[-1]}"
        )
    class_names, labels = match_classes(names or numbered(count), classes, ordered=True)
    if len(class_names) > VOID:
        raise ValueError(f"masks can have {VOID} classes at most, not {len(class_names)}")
    table = np.full(256, -1, np.int16)
    table[:count] = labels
    table[[value for value in ignored if 0 <= value <= VOID]] = VOID
    if black_and_white and count == 2:
        table[255] = labels[1]
    return class_names, table


def _plain(name: str) -> str:
    return re.sub(r"(?<=\D)[ _/-]|[ _/](?=\D)", "", unicodedata.normalize("NFC", name).casefold())
