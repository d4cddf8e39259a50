"""Splits whose examples are files: finding, checking and decoding them."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sat_ext.data import images
from sat_ext.data.options import ROLES, Options, divide
from sat_ext.data.splits import Split, TensorSplit
from sat_ext.data.workers import read_ahead


class Example(NamedTuple):
    image: Path
    label: int | Path
    """A class, or the file of a mask."""


class FileSplit(Split):
    """A split that decodes an example when asked. `table[v]` is the label of mask value `v`."""

    def __init__(
        self, examples: Sequence[Example], shape: tuple[int, int, int], table: np.ndarray
    ) -> None:
        self.examples = examples
        self.shape = shape
        self.table = table

    def __len__(self) -> int:
        return len(self.examples)

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        path, label = self.examples[index]
        image = images.read_image(path)
        if isinstance(label, int):
            return images.fit_image(image, self.shape, crop=True), torch.tensor(label)
        mask = images.read_mask(label)
        if mask.shape != (image.height, image.width):
            raise _sizes_differ(path, label)
        if (labels := self.table[mask]).min() < 0:
            raise ValueError(f"{label}: mask value {mask[labels < 0][0]} is not a class")
        return (
            images.fit_image(image, self.shape, crop=False),
            images.fit_mask(labels.astype(np.uint8), self.shape),
        )

    def subset(self, indices: Tensor) -> "FileSplit":
        return FileSplit([self.examples[i] for i in indices.tolist()], self.shape, self.table)


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _visible(path.name) and path.is_dir())


def role_folders(folder: Path) -> dict[str, Path]:
    """The subfolders named like a split, as `Training_set`, under "train", "val" and "test"."""
    stems = {p: re.sub(r"[ _-]?(set|data|\d+)$", "", p.name.lower()) for p in subfolders(folder)}
    return {role: path for name, role in ROLES.items() for path in stems if stems[path] == name}


def image_files(folder: Path, *, deep: bool = True) -> list[Path]:
    """The images in `folder`, and if `deep` below it, in an order that no file system changes."""
    found = sorted(
        folder / name
        for name in os.listdir(folder)
        if _visible(name) and os.path.splitext(name)[1].lower() in images.SUFFIXES
    )
    for below in subfolders(folder) if deep else ():
        if not folder.resolve().is_relative_to(below.resolve()):  # A link back up never ends.
            found += image_files(below)
    return found


def open_files(
    root: Path,
    parts: Mapping[str, Sequence[Example]],
    options: Options,
    table: np.ndarray | None = None,
) -> tuple[Split, Split]:
    """Check every file, divide the examples, and decode them now if they fit in memory."""
    examples = [example for part in parts.values() for example in part]
    headers = dict(zip((e.image for e in examples), read_ahead(_inspect, examples), strict=True))

    def content(chosen: Sequence[Example]) -> list[Hashable]:
        alike = Counter(headers[path].fingerprint for path, _ in chosen)
        return [
            hashlib.sha256(path.read_bytes()).digest()
            if alike[headers[path].fingerprint] > 1
            else path
            for path, _ in chosen
        ]

    train, test = divide(
        parts,
        options,
        name=lambda example: example.image.relative_to(root).as_posix(),
        stratum=lambda example: example.image.relative_to(root).parts[:-1],
        content=content,
    )
    channels = options.channels or (1 if all(header.grey for header in headers.values()) else 3)
    shape = (channels, *(options.size or _natural_size(headers, dense=table is not None)))
    table = np.arange(256) if table is None else table
    lazy = FileSplit(train, shape, table), FileSplit(test, shape, table)
    if sum(split.nbytes for split in lazy) > options.memory:
        return lazy
    return decode_all(lazy[0]), decode_all(lazy[1])


def decode_all(
    split: Split, device: torch.device | str = "cpu", workers: int | None = None
) -> TensorSplit:
    """The whole of `split` as tensors on `device`, with the images channels-last."""
    channels, height, width = split.shape
    _, label = split.read(0)
    pixels = torch.empty(len(split), height, width, channels, dtype=torch.uint8, device=device)
    pixels = pixels.permute(0, 3, 1, 2)
    labels = label.new_empty(len(split), *label.shape, device=device)
    for index, (image, label) in enumerate(read_ahead(split.read, range(len(split)), workers)):
        pixels[index], labels[index] = image, label
    return TensorSplit(pixels, labels)


def _inspect(example: Example) -> images.Header:
    header = images.inspect(example.image)
    if isinstance(example.label, Path) and images.inspect(example.label).sides != header.sides:
        raise _sizes_differ(example.image, example.label)
    return header


def _natural_size(headers: Mapping[Path, images.Header], *, dense: bool) -> tuple[int, int]:
    """The commonest size for segmentation. For classification, a common small size or 224."""
    sizes = Counter(header.sides for header in headers.values())
    sides = sizes.most_common(1)[0][0]
    if not dense and (len(sizes) > 1 or sides[1] > 512):
        return (min(224, sides[0]),) * 2 if max(map(max, sizes)) < 224 else (224, 224)
    image = images.read_image(next(p for p, header in headers.items() if header.sides == sides))
    return image.height, image.width


def _sizes_differ(image: Path, mask: Path) -> ValueError:
    return ValueError(f"{mask}: the mask is not the size of its image, {image}")


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
