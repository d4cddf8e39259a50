"""Matching a data set's classes to a model's, by name."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from sat_ext.class_names import display_names, imagenet_classes
from sat_ext.data.notices import notice
from sat_ext.data.splits import VOID
from sat_ext.records.data_options import DataOptions

Classes = int | Sequence[str] | None
"""A model's classes: their names in the order of its outputs, or only their number."""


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
    # A model with one output tells two classes apart by its sign.
    known = numbered(max(classes, 2)) if isinstance(classes, int) else tuple(classes)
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
            notice(
                f"the model's classes have no names: taking them to be the data's {len(names)} "
                f"in sorted order, from {names[0]!r} to {names[-1]!r}"
            )
        return tuple(names), list(range(len(names)))

    if numbers and not named_by_numbers:
        raise ValueError(
            f"the data has label {max(map(int, names))}, but the model has {len(known)} classes"
        )
    if is_numbered(known):
        raise ValueError(
            f"the data has {len(names)} named classes and the model {len(known)} unnamed ones: "
            "give the model's class names, in the order of its outputs. If those are features and "
            "no classes, train a head on them first"
        )
    stray = names[found.index(None)]
    nearest = difflib.get_close_matches(stray, known, n=1)
    hint = f" (the nearest is {nearest[0]!r})" if nearest else ""
    raise ValueError(f"class {stray!r} is not one of the model's {len(known)} classes{hint}")


def label_names(
    names: Sequence[str], options: DataOptions, *, folders: bool
) -> tuple[tuple[str, ...], dict[str, int]]:
    """`match_classes` for the sorted `names` of class folders, or of a table's labels."""
    classes = options.classes
    if not isinstance(classes, tuple) and all(map(str.isdecimal, names)):
        everything = names if classes in (None, len(names)) else numbered(classes or 0)
        as_text = tuple(sorted(everything))
        # Folders for only a few of the classes cannot be those that the model was trained on.
        in_doubt = folders and classes and len(names) > classes / 2 and as_text != tuple(everything)
        if options.class_order == "text":
            classes = as_text
        elif options.class_order is None and in_doubt:
            raise ValueError(
                f"the class folders are numbers, and the model's {classes} classes have no names. "
                f"Set class_order to numeric if its outputs are {', '.join(everything[:3])}, ..., "
                f"or to text if they are {', '.join(as_text[:3])}, ..., as torchvision's "
                "ImageFolder orders them"
            )
    class_names, labels = match_classes(names, classes, ordered=False)
    return class_names, dict(zip(names, labels, strict=True))


def mask_table(
    values: Mapping[int, object],
    names: Sequence[str] | None,
    classes: Classes,
    void: int | None,
    first: int | None = None,
) -> tuple[tuple[str, ...], np.ndarray]:
    """The class names, and the label of each mask value in 0..255: -1 where it has none.

    `values` has the values that occur, each with a file or array that holds it. `names` are the
    data's own, if it has any. `first` is the value of the first class.
    """
    black_and_white = void is None and not first and set(values) == {0, 255}
    ignored = {VOID, *range(first or 0)} | (set() if void is None else {void})
    highest = max(set(values) - ignored, default=first or 0)
    if names is not None:
        if first and len(names) == highest + 1:
            raise ValueError(
                f"the data's {len(names)} class names seem to count from mask value 0; with "
                f"first_class, they must begin with the name of value {first}"
            )
        names = names[:-1] if not first and void == len(names) - 1 else names
        count = len(names)
    elif classes is not None:
        count = max(classes, 2) if isinstance(classes, int) else len(classes)
    else:
        count = 2 if black_and_white else highest + 1 - (first or 0)
    if first is None:  # Values 1..N for N classes, with 0 said to be void, can mean nothing else.
        first = int(void == 0 and highest == count)
    if highest - first >= count:
        advice = f"if it marks unlabelled pixels, set void to {highest}"
        if highest == count:
            advice = f"if the classes count from 1 and 0 is void, set first_class to 1; {advice}"
        raise ValueError(
            f"{values[highest]}: mask value {highest} is not one of the {count} classes; {advice}"
        )
    if black_and_white and count != 2:
        raise ValueError(
            f"{values[255]}: the masks hold only 0 and 255, which makes two classes and not "
            f"{count}; if 255 marks unlabelled pixels, set void to 255"
        )
    class_names, labels = match_classes(names or numbered(count), classes, ordered=True)
    if first + len(class_names) > VOID:
        raise ValueError(f"masks can have {VOID - first} classes at most, not {len(class_names)}")
    table = np.full(256, -1, np.int16)
    table[first : first + count] = labels
    table[[value for value in ignored if 0 <= value <= VOID]] = VOID
    if black_and_white:
        table[255] = labels[1]
    return class_names, table


def _plain(name: str) -> str:
    return re.sub(r"(?<=\D)[ _/-]|[ _/](?=\D)", "", unicodedata.normalize("NFC", name).casefold())
