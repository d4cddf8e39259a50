"""Data that arrives as arrays: `.npz` archives, and the common end of the standard data sets."""

import hashlib
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sat_ext.data.classes import mask_table, match_classes, numbered
from sat_ext.data.images import MAX_PIXELS, fit_image, fit_mask
from sat_ext.data.on_disk import decode_all
from sat_ext.data.options import ROLES, Options, divide
from sat_ext.data.splits import VOID, Augment, Split, Splits, TensorSplit

MAX_ARCHIVE_BYTES = 8 * 2**30
MAX_CLASSES = 100_000

Arrays = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""For each split, uint8 images [N, H, W, C] and labels: int64 [N] or uint8 [N, H, W]."""


class ResizedSplit(Split):
    """A split in memory, seen at another size or number of channels."""

    def __init__(self, source: TensorSplit, shape: tuple[int, int, int]) -> None:
        self.source = source
        self.shape = shape

    def __len__(self) -> int:
        return len(self.source)

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        from PIL import Image

        pixels, label = self.source.read(index)
        image = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
        if label.ndim == 0:
            return fit_image(image, self.shape, crop=True), label
        return fit_image(image, self.shape, crop=False), fit_mask(label.numpy(), self.shape)

    def subset(self, indices: Tensor) -> "ResizedSplit":
        return ResizedSplit(self.source.subset(indices), self.shape)


def read_npz(path: Path, options: Options) -> Splits:
    """Arrays named like `x_train` and `y_train`, `train_images` and `train_labels`, or `x`, `y`."""
    try:
        arrays = _read_archive(path)
        names = arrays.pop("class_names", None)
        kinds: dict[str, dict[str, str]] = {"x": {}, "y": {}}
        for key in arrays:
            words = key.lower().split("_")
            role = next((ROLES[word] for word in words if word in ROLES), "train")
            match [word for word in words if word not in ROLES]:
                case ["x" | "images" | "data"]:
                    kinds["x"][role] = key
                case ["y" | "labels" | "masks" | "targets"]:
                    kinds["y"][role] = key
        if not kinds["x"]:
            raise ValueError(f"it needs arrays named x_train and y_train, but has {list(arrays)}")
        parts = {}
        for role, key in kinds["x"].items():
            x = _as_images(key, arrays[key])
            if role in kinds["y"]:
                parts[role] = x, _as_labels(kinds["y"][role], arrays[kinds["y"][role]], x, options)
            elif kinds["y"]:
                raise ValueError(f"{key} has no labels")
            else:
                parts[role] = x, np.full(len(x), -1)
        listed = None if names is None else names.astype(str).ravel().tolist()
        return from_arrays(path.stem, parts, listed, options)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from error


def from_arrays(name: str, parts: Arrays, names: Sequence[str] | None, options: Options) -> Splits:
    """Match the classes, divide the examples and bring them to the size that was asked for."""
    shapes = {role: (x.shape[1:], y.shape[1:]) for role, (x, y) in parts.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"the splits differ in their shapes of (image, label): {shapes}")
    everything = np.concatenate([y for _, y in parts.values()])
    dense, labelled = everything.ndim > 1, bool(everything.min() >= 0)
    if dense:
        present = torch.from_numpy(everything).flatten().bincount().nonzero().flatten().tolist()
        values = dict.fromkeys(present, "the masks")
        class_names, table = mask_table(values, names, options.classes, options.void)
        table = table.astype(np.uint8)
    elif labelled:
        names = names or numbered(everything.max() + 1)
        if everything.max() >= len(names):
            raise ValueError(f"label {everything.max()} is not one of the {len(names)} classes")
        class_names, labels = match_classes(names, options.classes, ordered=True)
        table = np.array(labels)
    else:
        class_names, table = (), np.array([-1])

    train, test = divide(
        {role: [(role, index) for index in range(len(x))] for role, (x, _) in parts.items()},
        options,
        name=lambda example: str(example[1]),
        stratum=lambda example: 0 if dense else int(parts[example[0]][1][example[1]]),
        content=lambda chosen: [hashlib.sha256(parts[r][0][i]).digest() for r, i in chosen],
    )

    def gather(examples: list[tuple[str, int]]) -> Split:
        x, y = parts[examples[0][0]]
        if (indices := [index for _, index in examples]) != list(range(len(x))):
            x, y = x[indices], y[indices]
        split = TensorSplit(torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(table[y]))
        shape = (options.channels or split.shape[0], *(options.size or split.shape[1:]))
        if shape == split.shape:
            return split
        resized = ResizedSplit(split, shape)
        return decode_all(resized, workers=0) if resized.nbytes <= options.memory else resized

    first = gather(train)
    augment = Augment.usual(first.shape)
    return Splits(name, first, gather(test), class_names, dense, augment, labelled=labelled)


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > MAX_ARCHIVE_BYTES:
            raise ValueError(
                f"it unpacks to {size / 2**30:.1f} GiB, over the limit of "
                f"{MAX_ARCHIVE_BYTES / 2**30:g} GiB; folders of images have no such limit"
            )
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
            for name in archive.namelist()
            if name.endswith(".npy")
        }


def _as_images(key: str, x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        x = x[..., None]
    elif x.ndim == 4 and x.shape[3] not in (1, 3) and x.shape[1] in (1, 3):
        x = x.transpose(0, 2, 3, 1)
    if x.ndim != 4 or x.shape[3] not in (1, 3) or x.size == 0 or x.dtype.kind not in "buif":
        raise ValueError(
            f"{key} must hold images as [N, H, W], [N, H, W, C] or [N, C, H, W] with 1 or 3 "
            f"channels, not {x.dtype} {list(x.shape)}"
        )
    if x.shape[1] * x.shape[2] > MAX_PIXELS:
        raise ValueError(f"the images in {key} are over the limit of {MAX_PIXELS:,} pixels")
    if x.dtype != np.uint8:
        low, high = x.min(), x.max()
        if x.dtype.kind in "bf" and low >= 0 and high <= 1:
            x = np.rint(x * np.float32(255))
        elif not (low >= 0 and high <= 255 and (x == np.rint(x)).all()):
            raise ValueError(
                f"{key} ranges from {low:g} to {high:g}: pixels must lie in [0, 1] or be whole "
                "numbers in 0..255, without normalisation"
            )
    return np.ascontiguousarray(x, np.uint8)


def _as_labels(key: str, y: np.ndarray, x: np.ndarray, options: Options) -> np.ndarray:
    count, height, width, _ = x.shape
    if y.dtype.kind not in "buif" or (y.dtype.kind == "f" and (y != np.rint(y)).any()):
        raise ValueError(f"{key} must hold whole numbers; names go in an array class_names")
    if y.shape in ((count,), (count, 1)):
        y, limit = y.reshape(count), MAX_CLASSES - 1
    elif y.ndim == 2 and len(y) == count and y.min() == 0 and (y.sum(1) == 1).all():
        y, limit = y.argmax(1), MAX_CLASSES - 1
    elif y.shape in ((count, height, width), (count, 1, height, width), (count, height, width, 1)):
        y, limit = y.reshape(count, height, width), VOID
        if options.void is not None and not 0 <= options.void <= VOID:
            y = np.where(y == options.void, VOID, y.astype(np.int32))
    else:
        raise ValueError(f"{key} of shape {list(y.shape)} does not fit images of {list(x.shape)}")
    if y.min() < 0 or y.max() > limit:
        raise ValueError(f"{key} ranges from {y.min()} to {y.max()}, outside 0..{limit}")
    return y.astype(np.int64 if y.ndim == 1 else np.uint8)
