"""What every data source returns: a training split, a test split and their description."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from sat_ext.class_names import display_names
from sat_ext.data.content import DIGEST_BYTES, digests_of, find_copies, hashes
from sat_ext.data.division import note_copies
from sat_ext.data.workers import read_ahead
from sat_ext.ops.arguments import VOID_LABEL
from sat_ext.records.data_options import DataOptions
from sat_ext.runtime import meter

VOID = VOID_LABEL
"""The dense label of a pixel that belongs to no class."""


def as_pixels(stored: Tensor) -> Tensor:
    """Images as a `Split` stores them, as fp32 in [0, 1]."""
    return stored / 255 if stored.dtype == torch.uint8 else stored


@dataclass(frozen=True)
class Augment:
    """Shift by up to `shift` pixels each way, mirroring at the border, and flip half the images."""

    shift: int = 0
    flip: bool = False

    @classmethod
    def usual(cls, shape: tuple[int, int, int]) -> "Augment":
        """Flips, and shifts of an eighth of the shorter side: 4 pixels on CIFAR-10."""
        return cls(shift=min(shape[1:]) // 8, flip=True)


class Split(Dataset[tuple[Tensor, Tensor]], ABC):
    """A `Dataset` of (fp32 image in [0, 1] as [C, H, W], int64 label as [] or [H, W])."""

    shape: tuple[int, int, int]
    """(C, H, W) of every image."""
    _digests: Tensor | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> tuple[Tensor, Tensor]:
        """One example as stored: a uint8 or fp32 image, and an int64 class or a uint8 mask."""

    @abstractmethod
    def subset(self, indices: Tensor) -> Self:
        """The examples at `indices`, in that order."""

    def spread(self, count: int) -> "Split":
        """A random sample of at most `count` examples, in their order and the same every time.

        Every n-th example would not do: labels that cycle with that period would lose classes.
        """
        drawn = np.random.RandomState(0).permutation(len(self))[:count]
        return self.subset(torch.from_numpy(np.sort(drawn)))

    def content_digests(self) -> Tensor:
        """uint8 [N, 72]: what `among` knows each image by, from its pixels before resizing."""
        if self._digests is None:
            self._digests = self._digest_all()
        return self._digests

    def _digest_all(self) -> Tensor:
        digests = torch.empty(len(self), DIGEST_BYTES, dtype=torch.uint8, device="cpu")
        found = read_ahead(lambda i: digests_of(self._original(i)[None]), range(len(self)))
        for row, digest in enumerate(meter.counted("identifying images", found, len(self))):
            digests[row] = digest[0]
        return digests

    def _original(self, index: int) -> np.ndarray:
        """An image as [H, W, C], before any resizing."""
        return self.read(index)[0].permute(1, 2, 0).numpy(force=True)

    @property
    def nbytes(self) -> int:
        """The size of the decoded images, and of their masks if they have any."""
        return len(self) * sum(part.nbytes for part in self.read(0))

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = self.read(index)
        return as_pixels(image), label.long()


class TensorSplit(Split):
    """A split in memory.

    Args:
        images: [N, C, H, W] as uint8, or as fp32 in [0, 1] where 8 bits would lose something.
        labels: int64 [N], or uint8 [N, H, W].
        digests: The content digests of the originals, if `images` are resized copies.
    """

    def __init__(self, images: Tensor, labels: Tensor, digests: Tensor | None = None) -> None:
        if images.dtype not in (torch.uint8, torch.float32) or images.ndim != 4:
            raise ValueError(
                f"images must be uint8 or fp32 [N, C, H, W], not {images.dtype} "
                f"{list(images.shape)}"
            )
        if images.is_floating_point() and not all(0 <= end <= 1 for end in images.aminmax()):
            raise ValueError("images must be uint8, or fp32 in [0, 1]")
        count, channels, height, width = images.shape
        if labels.shape not in ((count,), (count, height, width)):
            raise ValueError(
                f"labels of shape {list(labels.shape)} do not fit images of {list(images.shape)}"
            )
        self.images = images
        self.labels = labels
        self.shape = (channels, height, width)
        self._digests = digests

    def __len__(self) -> int:
        return len(self.images)

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        return self.images[index], self.labels[index]

    def subset(self, indices: Tensor) -> "TensorSplit":
        digests = None if self._digests is None else self._digests[torch.as_tensor(indices).cpu()]
        return TensorSplit(self.images[indices], self.labels[indices], digests)

    def _digest_all(self) -> Tensor:
        return digests_of(self.images.permute(0, 2, 3, 1).numpy(force=True))

    def tensors(self) -> tuple[Tensor, Tensor]:
        """The whole split as (fp32 images in [0, 1], int64 labels)."""
        return as_pixels(self.images), self.labels.long()


@dataclass(frozen=True)
class Splits:
    """A data set. Labels index `class_names`; `train` and `test` share no image.

    Where `labelled` is false every label is -1. `palette` has the data set's own colour for each
    class, if it defines any.
    """

    name: str
    train: Split
    test: Split
    class_names: tuple[str, ...]
    dense: bool = False
    augment: Augment = Augment()
    labelled: bool = True
    palette: tuple[tuple[int, int, int], ...] | None = None
    validation: bool = False
    """Whether `test` is a validation split."""
    source: str | None = None
    """The name or path that `load_data` was given."""
    options: DataOptions = field(default_factory=DataOptions)
    """The options that it was given."""
    reading: str = ""
    """What it understood: the layout, where the splits came from, and the range of the pixels."""
    notices: tuple[str, ...] = ()
    """What it left out or took for granted."""

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(C, H, W) of every image."""
        return self.train.shape

    @property
    def identity(self) -> str:
        """Equal for data sets that test on the same images, whatever their names, order or size."""
        distinct = hashes(self.test.content_digests()).unique()
        return hashlib.sha256(distinct.numpy().tobytes()).hexdigest()[:16]

    def describe(self) -> str:
        """A few lines by which a user can check that the data was understood."""
        names = display_names(self.class_names)
        shown = ", ".join(names if len(names) <= 6 else (*names[:4], "...", names[-1]))
        labels = f"{'masks of ' * self.dense}{self.classes:,} classes ({shown})"
        counts = (
            f"{self.name}: {len(self.train):,} training and {len(self.test):,} "
            f"{'validation' if self.validation else 'test'} images of "
            f"{'x'.join(map(str, self.shape))}, with {labels if self.labelled else 'no labels'}."
        )
        reading = [f"Read as {self.reading}."] if self.reading else []
        return "\n".join([counts, *reading, *(f"Note: {text}." for text in self.notices)])


AnySplit = TypeVar("AnySplit", bound=Split)


def among(split: Split, stored: Tensor) -> Tensor:
    """bool [N]: which images of `split` are among those whose `content_digests()` are `stored`."""
    return find_copies(split.content_digests(), stored.cpu())[0]


def without_copies(train: AnySplit, test: Split, exact: bool = False) -> AnySplit:
    """`train` without the images that `test` has too; if `exact`, with the very same pixels."""
    own, tested = train.content_digests(), test.content_digests()
    copies = torch.isin(hashes(own), hashes(tested)) if exact else find_copies(tested, own)[1]
    note_copies(int(copies.sum()), len(train))
    return train.subset((~copies).nonzero()[:, 0]) if copies.any() else train


def decode_all(
    split: Split, device: torch.device | str = "cpu", workers: int | None = None
) -> TensorSplit:
    """The whole of `split` as tensors on `device`, with the images channels-last."""
    channels, height, width = split.shape
    image, label = split.read(0)
    pixels = image.new_empty(len(split), height, width, channels, device=device).permute(0, 3, 1, 2)
    labels = label.new_empty(len(split), *label.shape, device=device)
    read = read_ahead(split.read, range(len(split)), workers)
    for index, (image, label) in enumerate(meter.counted("reading images", read, len(split))):
        pixels[index], labels[index] = image, label
    return TensorSplit(pixels, labels)
