"""What every data source returns: a training split, a test split and their description."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from sat_ext.ops.arguments import VOID_LABEL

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

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> tuple[Tensor, Tensor]:
        """One example as stored: a uint8 image, and an int64 class or a uint8 mask."""

    @abstractmethod
    def subset(self, indices: Tensor) -> "Split":
        """The examples at `indices`, in that order."""

    def spread(self, count: int) -> "Split":
        """A random sample of at most `count` examples, in their order and the same every time.

        Every n-th example would not do: labels that cycle with that period would lose classes.
        """
        drawn = np.random.RandomState(0).permutation(len(self))[:count]
        return self.subset(torch.from_numpy(np.sort(drawn)))

    @property
    def nbytes(self) -> int:
        """The size of the decoded images, and of their masks if they have any."""
        return len(self) * sum(part.nbytes for part in self.read(0))

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = self.read(index)
        return image / 255, label.long()


class TensorSplit(Split):
    """A split in memory: uint8 `images` [N, C, H, W]; int64 `labels` [N] or uint8 [N, H, W]."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        if images.dtype != torch.uint8 or images.ndim != 4:
            raise ValueError(
                f"images must be uint8 [N, C, H, W], not {images.dtype} {list(images.shape)}"
            )
        count, channels, height, width = images.shape
        if labels.shape not in ((count,), (count, height, width)):
            raise ValueError(
                f"labels of shape {list(labels.shape)} do not fit images of {list(images.shape)}"
            )
        self.images = images
        self.labels = labels
        self.shape = (channels, height, width)

    def __len__(self) -> int:
        return len(self.images)

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        return self.images[index], self.labels[index]

    def subset(self, indices: Tensor) -> "TensorSplit":
        return TensorSplit(self.images[indices], self.labels[indices])

    def tensors(self) -> tuple[Tensor, Tensor]:
        """The whole split as (fp32 images in [0, 1], int64 labels)."""
        return self.images / 255, self.labels.long()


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

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(C, H, W) of every image."""
        return self.train.shape
