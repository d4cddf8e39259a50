"""From arrays to splits: the common end of `.npz` archives and the standard data sets."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from sat_ext.data.classes import match_classes, numbered
from sat_ext.data.depth import describe_pixels
from sat_ext.data.division import divide
from sat_ext.data.fitting import Fit
from sat_ext.data.mask_values import table_for_arrays
from sat_ext.data.notices import notice
from sat_ext.data.splits import Augment, Split, Splits, TensorSplit, decode_all, without_copies
from sat_ext.records.data_options import DataOptions

Arrays = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""For each split, uint8 or fp32 images [N, H, W, C], and labels: int64 [N] or uint8 [N, H, W]."""

# Up to this many classes, as ImageNet has, a small sample may well show only a few of them.
_SPARSE_CLASSES = 1000


class ResizedSplit(Split):
    """A split in memory, seen at another size or number of channels."""

    def __init__(self, originals: TensorSplit, fit: Fit) -> None:
        self.originals, self.fit, self.shape = originals, fit, fit.shape

    def __len__(self) -> int:
        return len(self.originals)

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        pixels, label = self.originals.read(index)
        image = self.fit.image(pixels.permute(1, 2, 0).numpy())
        return image, self.fit.mask(label.numpy()) if label.ndim else label

    def subset(self, indices: Tensor) -> "ResizedSplit":
        return ResizedSplit(self.originals.subset(indices), self.fit)

    def content_digests(self) -> Tensor:
        return self.originals.content_digests()


def from_arrays(
    name: str,
    parts: Arrays,
    names: Sequence[str] | None,
    options: DataOptions,
    pixels: str = "8-bit pixels",
) -> Splits:
    """Match the classes, divide the examples and bring them to the size that was asked for."""
    shapes = {role: (x.shape[1:], y.shape[1:]) for role, (x, y) in parts.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"the splits differ in their shapes of (image, label): {shapes}")
    everything = np.concatenate([y for _, y in parts.values()])
    dense, labelled = everything.ndim > 1, bool(everything.min() >= 0)
    if dense:
        class_names, table = table_for_arrays(everything, names, options)
    elif labelled:
        class_names, table = _class_table(everything, names, options)
    else:
        class_names, table = (), np.array([-1])

    first, second, origin = divide(
        {role: [(role, index) for index in range(len(x))] for role, (x, _) in parts.items()},
        options,
        name=lambda example: str(example[1]),
        stratum=lambda example: 0 if dense else int(parts[example[0]][1][example[1]]),
    )

    def gather(examples: list[tuple[str, int]]) -> TensorSplit:
        x, y = parts[examples[0][0]]
        if (indices := [index for _, index in examples]) != list(range(len(x))):
            x, y = x[indices], y[indices]
        return TensorSplit(torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(table[y]))

    train, test = gather(first), gather(second)
    fit = Fit.of(options, train.shape[0], lambda: train.shape[1:], dense)

    def fitted(split: TensorSplit) -> Split:
        if fit.leaves_alone(split.shape):
            return split
        resized = ResizedSplit(split, fit)
        if not options.fits_in_memory(resized.nbytes):
            return resized
        decoded = decode_all(resized, workers=0)
        return TensorSplit(decoded.images, decoded.labels, split.content_digests())

    return Splits(
        name,
        fitted(without_copies(train, test, exact=bool(options.keep_copies))),
        fitted(test),
        class_names,
        dense,
        Augment.usual(fit.shape),
        labelled=labelled,
        reading=f"arrays; {origin}; {describe_pixels(options, pixels)}",
    )


def _class_table(
    labels: np.ndarray, names: Sequence[str] | None, options: DataOptions
) -> tuple[tuple[str, ...], np.ndarray]:
    highest, distinct = int(labels.max()), len(np.unique(labels))
    if not names and not options.classes and highest >= max(_SPARSE_CLASSES, 10 * distinct):
        raise ValueError(
            f"label {highest:,} would make {highest + 1:,} classes, of which only {distinct:,} "
            f"occur: over the limit of {_SPARSE_CLASSES:,} classes, a tenth of them must. If it "
            "is no stray label, set classes to their number"
        )
    if not names and not options.classes and distinct <= highest:
        notice(f"the highest label makes {highest + 1:,} classes, of which {distinct:,} occur")
    names = names or numbered(highest + 1)
    if highest >= len(names):
        raise ValueError(f"label {highest} is not one of the {len(names)} classes")
    class_names, table = match_classes(names, options.classes, ordered=True)
    return class_names, np.array(table)
