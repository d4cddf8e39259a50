"""Splits whose examples are files: checking, dividing and decoding them."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sat_ext.data import images
from sat_ext.data.content import digests_of
from sat_ext.data.depth import describe_pixels, require_full_range
from sat_ext.data.division import divide, note_copies
from sat_ext.data.fitting import Fit
from sat_ext.data.listing import note_unused
from sat_ext.data.splits import Augment, Split, Splits, TensorSplit, decode_all, without_copies
from sat_ext.data.workers import read_ahead
from sat_ext.records.data_options import DataOptions
from sat_ext.runtime import meter

Headers = Mapping[Path, images.Header]

# Decoding more files than this, only to compare them, would hold up every command for too long.
_COMPARED_BY_CONTENT = 100_000


class Example(NamedTuple):
    image: Path
    label: int | Path
    """A class, or the file of a mask."""


class Layout(NamedTuple):
    """What a reader found in a folder."""

    kind: str
    parts: Mapping[str, Sequence[Example]]
    """The examples of whichever of "train", "val" and "test" there are."""
    class_names: tuple[str, ...] = ()
    table: np.ndarray | None = None
    """For masks, `table[v]` is the label of value `v`."""
    also_read: Sequence[Path] | None = ()
    """The other files that were used. None for a known data set, of which only a part is meant."""


class FileSplit(Split):
    """A split that decodes an example when asked."""

    def __init__(
        self,
        examples: Sequence[Example],
        fit: Fit,
        table: np.ndarray | None,
        pixel_range: tuple[float, float] | None,
    ) -> None:
        self.examples, self.fit, self.table, self.pixel_range = examples, fit, table, pixel_range
        self.shape = fit.shape
        self._noted: list[Tensor] | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        path, label = self.examples[index]
        pixels = self._original(index)
        if self._noted is not None:
            self._noted[index] = digests_of(pixels[None])
        if isinstance(label, int):
            return self.fit.image(pixels), torch.tensor(label, device="cpu")
        assert self.table is not None
        mask = images.read_mask(label)
        if mask.shape != pixels.shape[:2]:
            raise _sizes_differ(path, label)
        if (labels := self.table[mask]).min() < 0:
            raise ValueError(f"{label}: mask value {mask[labels < 0][0]} is not a class")
        return self.fit.image(pixels), self.fit.mask(labels.astype(np.uint8))

    def subset(self, indices: Tensor) -> "FileSplit":
        chosen = [self.examples[i] for i in indices.tolist()]
        subset = FileSplit(chosen, self.fit, self.table, self.pixel_range)
        subset._digests = None if self._digests is None else self._digests[indices.cpu()]
        return subset

    def in_memory(self) -> TensorSplit:
        """Decode every file once, for both its image and its digest."""
        self._noted = [torch.empty(0)] * len(self)
        decoded = decode_all(self)
        return TensorSplit(decoded.images, decoded.labels, torch.cat(self._noted))

    def _original(self, index: int) -> np.ndarray:
        return images.read_pixels(self.examples[index].image, self.pixel_range)


def open_files(root: Path, layout: Layout, options: DataOptions) -> Splits:
    """Check every file, divide the examples, and decode them now if they fit in memory."""
    examples = [example for part in layout.parts.values() for example in part]
    inspected = meter.counted("checking files", read_ahead(_inspect, examples), len(examples))
    headers = dict(zip((e.image for e in examples), inspected, strict=True))
    pixels = _check_depth(headers, options)
    if layout.also_read is not None:
        masks = (label for _, label in examples if isinstance(label, Path))
        note_unused(root, [*headers, *masks, *layout.also_read])

    dense = layout.table is not None
    train, test, origin = divide(
        layout.parts,
        options,
        name=lambda example: example.image.relative_to(root).as_posix(),
        stratum=lambda example: (example.image.parent, None if dense else example.label),
    )
    train = _without_identical_files(train, test, headers)
    channels = 1 if all(header.grey for header in headers.values()) else 3
    fit = Fit.of(options, channels, lambda: _natural_size(headers, dense), dense)
    first, second = (FileSplit(e, fit, layout.table, options.pixel_range) for e in (train, test))
    splits: tuple[Split, Split] = first, second
    if held := options.fits_in_memory(first.nbytes + second.nbytes):
        splits = first.in_memory(), second.in_memory()
    if not options.keep_copies and (held or len(first) + len(second) <= _COMPARED_BY_CONTENT):
        splits = without_copies(*splits), splits[1]
    return Splits(
        root.resolve().name,
        *splits,
        layout.class_names,
        dense,
        Augment.usual(fit.shape) if layout.class_names else Augment(),
        labelled=bool(layout.class_names),
        reading=f"{layout.kind}; {origin}; {pixels}",
    )


def _inspect(example: Example) -> images.Header:
    header = images.inspect(example.image)
    if isinstance(example.label, Path) and images.inspect(example.label).sides != header.sides:
        raise _sizes_differ(example.image, example.label)
    return header


def _check_depth(headers: Headers, options: DataOptions) -> str:
    """Refuse files whose range is in doubt, and say which range the others are read in."""
    deep = [path for path, header in headers.items() if header.deep]
    if deep and options.pixel_range is None:
        sample = deep[:: -(-len(deep) // 64)]
        images.read_image(sample[0])  # Floats have no usual range, and it says so.
        peaks = np.array(list(read_ahead(images.peak, sample)))
        require_full_range(f"the 16-bit data with {sample[0]}", peaks, 65535)
    elif 0 < len(deep) < len(headers):
        shallow = next(path for path, header in headers.items() if not header.deep)
        raise ValueError(f"no pixel_range fits both the 8 bits of {shallow} and those of {deep[0]}")
    elif not deep and options.pixel_range and options.pixel_range[1] > 256:
        raise ValueError(
            f"pixel_range ends at {options.pixel_range[1]:g}, but files such as "
            f"{next(iter(headers))} have 8 bits, so they would be read as nearly black"
        )
    return describe_pixels(options, "16-bit pixels, scaled to 8 bits" if deep else "8-bit pixels")


def _without_identical_files(
    train: list[Example], test: list[Example], headers: Headers
) -> list[Example]:
    """This check needs no decoding, so it covers any number of files."""

    def content(path: Path) -> bytes:
        return hashlib.sha256(path.read_bytes()).digest()

    shared = set.intersection(*({headers[p].fingerprint for p, _ in e} for e in (train, test)))
    scored = {content(path) for path, _ in test if headers[path].fingerprint in shared}
    kept = [
        example
        for example in train
        if headers[example.image].fingerprint not in shared or content(example.image) not in scored
    ]
    note_copies(len(train) - len(kept), len(train))
    return kept


def _natural_size(headers: Headers, dense: bool) -> tuple[int, int]:
    """The commonest size for segmentation. For classification, a common small size or 224."""
    sizes = Counter(header.sides for header in headers.values())
    sides = sizes.most_common(1)[0][0]
    if not dense and (len(sizes) > 1 or sides[1] > 512):
        return (min(224, sides[0]),) * 2 if max(map(max, sizes)) < 224 else (224, 224)
    return images.upright_size(next(p for p, header in headers.items() if header.sides == sides))


def _sizes_differ(image: Path, mask: Path) -> ValueError:
    return ValueError(f"{mask}: the mask is not the size of its image, {image}")
