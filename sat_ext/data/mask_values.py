"""Checking that the values in masks are class numbers, and not shades of grey."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from sat_ext.data.classes import mask_table
from sat_ext.data.images import mask_encoding, read_mask
from sat_ext.data.splits import VOID
from sat_ext.data.workers import read_ahead
from sat_ext.records.data_options import DataOptions

ClassTable = tuple[tuple[str, ...], np.ndarray]
"""The class names, and the label of each mask value."""

# Values below this pass for class numbers without a closer look.
_FEW = 32


def values_in_files(masks: Sequence[Path], options: DataOptions) -> dict[int, Path]:
    """Each value that occurs, with the first file that holds it."""
    values: dict[int, Path] = {}
    colours: dict[int, tuple[list[int], Path]] = {}
    kinds: dict[tuple[int, ...], Path] = {}
    for path, (present, palette) in zip(masks, read_ahead(_survey, masks), strict=True):
        values = dict.fromkeys(present, path) | values
        kinds.setdefault(tuple(value for value in present if value), path)
        for value in present if palette else ():
            colour = palette[3 * value : 3 * value + 3]
            if colours.setdefault(value, (colour, path))[0] != colour:
                raise ValueError(
                    f"{path}: palette index {value} has another colour in {colours[value][1]}, "
                    "so the indices are not class numbers; save all masks with one palette"
                )
    if options.void is None and kinds.keys() - {()} == {(1,), (255,)}:
        # A mask of one bit is black and white like the others. With 8 bits, 1 is not white.
        if not all(mask_encoding(path)[0] for path in masks if 1 in _survey(path)[0]):
            raise ValueError(
                f"{kinds[1,]} marks its foreground with 1, and {kinds[255,]} with 255; save them "
                "alike or, if 255 marks unlabelled pixels, set void to 255"
            )
        del values[1]
    return values


def table_for_files(
    values: Mapping[int, Path], names: Sequence[str] | None, options: DataOptions
) -> ClassTable:
    class_names, table = _table(values, lambda value: read_mask(values[value]), names, options)
    if 1 not in values and table[255] != VOID:
        table[1] = table[255]  # For the masks of one bit among black and white ones.
    return class_names, table


def table_for_arrays(
    masks: np.ndarray, names: Sequence[str] | None, options: DataOptions
) -> ClassTable:
    def holding(value: int) -> np.ndarray:
        return next(mask for mask in masks if (mask == value).any())

    present = torch.from_numpy(masks).flatten().bincount().nonzero().flatten().tolist()
    class_names, table = _table(dict.fromkeys(present, "the masks"), holding, names, options)
    return class_names, table.astype(np.uint8)


def _table(
    values: Mapping[int, object],
    holding: Callable[[int], np.ndarray],
    names: Sequence[str] | None,
    options: DataOptions,
) -> ClassTable:
    """`mask_table`, unless the values make no sense as classes. `holding(v)` is a mask with `v`."""
    used = sorted(v for v in values if v not in (VOID, options.void))
    if not used:
        raise ValueError(f"{values[max(values)]}: every pixel of every mask is void")
    stated = names or options.classes
    count = stated if isinstance(stated, int) else len(stated or ())
    where = values[used[-1]]
    if used[-1] >= max(_FEW, count + 1) and _is_blurred(holding(used[-1])):
        raise ValueError(
            f"{where}: the mask is anti-aliased, or was resized smoothly: most of its values are "
            "shades along edges, not classes. Threshold it, or resize it by nearest neighbour"
        )
    if not stated and used[-1] >= max(_FEW, 8 * len(used)):
        raise ValueError(
            f"{where}: the masks hold only the values {used}, which look like shades of grey. Save "
            "them as class numbers 0, 1, 2, ..., or set void, or set classes to their number"
        )
    if not stated and set(values) == {0}:
        raise ValueError(f"{where}: every pixel of every mask is 0, so there is only one class")
    return mask_table(values, names, options.classes, options.void, options.first_class)


def _survey(path: Path) -> tuple[list[int], list[int]]:
    return np.flatnonzero(np.bincount(read_mask(path).ravel())).tolist(), mask_encoding(path)[1]


def _is_blurred(mask: np.ndarray) -> bool:
    """Whether most values fill no area: a class has pixels with neighbours of its own."""
    corner = mask[:-1, :-1]
    solid = corner[(corner == mask[1:, :-1]) & (corner == mask[:-1, 1:])]
    distinct = len(np.unique(mask))
    return distinct > max(4, min(2 * len(np.unique(solid)), 100))
