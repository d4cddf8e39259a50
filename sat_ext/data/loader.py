"""Training batches, shuffled and augmented on the device."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from sat_ext.data.splits import Augment, Split, TensorSplit, decode_all
from sat_ext.data.workers import read_ahead
from sat_ext.runtime.transfer import fits_on, upload


class Loader:
    """Batches of one shape: fp32 channels-last images in [0, 1], and int64 labels.

    Order and augmentation depend on `seed`, the epoch and the position in it, and on nothing else.
    `batch_size` is the global batch, of which rank `r` gets the `r`-th of `world` equal slices. A
    ragged last batch is dropped; a split smaller than one batch is repeated to fill it.

    A split that fits stays on `device`. Any other streams through `workers` threads.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int,
        *,
        device: torch.device | str = "cpu",
        augment: Augment | None = None,
        seed: int = 0,
        rank: int = 0,
        world: int = 1,
        workers: int | None = None,
    ) -> None:
        if not 0 <= rank < world:
            raise ValueError(f"rank {rank} is not one of {world} processes")
        if batch_size < 1 or batch_size % world:
            raise ValueError(
                f"batch size {batch_size} must be a positive multiple of the {world} processes"
            )
        if len(split) == 0:
            raise ValueError("the split has no images")
        self.augment = augment or Augment()
        if not 0 <= self.augment.shift < min(split.shape[1:]):
            raise ValueError(f"cannot shift images of {split.shape} by {self.augment.shift}")
        self.split, self.batch_size, self.device = split, batch_size, torch.device(device)
        self.seed, self.rank, self.world, self.workers = seed, rank, world, workers
        self._resident = self._make_resident()

        # Row `shift` lists the source of each output row, and likewise for columns, followed by
        # their flipped versions. Augmenting a batch is then a single gather.
        _, height, width = split.shape
        columns = _shifted(width, self.augment.shift)
        self._rows = self._upload(_shifted(height, self.augment.shift) * width)
        self._columns = self._upload(torch.cat([columns, columns.flip(1)]))

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        return max(1, len(self.split) // self.batch_size)

    def epoch(self, number: int, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """The batches of epoch `number`, from step `start` on."""
        if number < 0 or not 0 <= start <= len(self):
            raise ValueError(f"there is no step {start} in epoch {number} of {len(self)} steps")
        plan = self._plan(number)[start:]
        on_device = self._upload(plan)
        if self._resident is not None:
            for indices, rows, columns in on_device:
                yield self._gather(*self._resident, indices, rows, columns)
            return
        count = plan.shape[2]
        order = plan[:, 0].flatten().numpy()
        examples = read_ahead(self.split.read, order, self.workers, ahead=2 * count)
        everyone = torch.arange(count, device=self.device)
        for _, rows, columns in on_device:
            images, labels = zip(*islice(examples, count), strict=True)
            pixels = self._upload(torch.stack([image.permute(1, 2, 0) for image in images]))
            yield self._gather(pixels, self._upload(torch.stack(labels)), everyone, rows, columns)

    def _plan(self, epoch: int) -> Tensor:
        """[steps, 3, this rank's batch]: each example's index, and its row and column variant."""
        random = np.random.default_rng([self.seed % 2**64, epoch])
        shape = (len(self), self.world, self.batch_size // self.world)
        shifts = 2 * self.augment.shift + 1
        draws = (
            np.resize(random.permutation(len(self.split)), shape),
            random.integers(shifts, size=shape),
            random.integers(shifts * (2 if self.augment.flip else 1), size=shape),
        )
        return torch.from_numpy(np.stack([draw[:, self.rank] for draw in draws], axis=1))

    def _gather(
        self, images: Tensor, labels: Tensor, indices: Tensor, rows: Tensor, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Pick and augment examples from stored `images` [N, H, W, C] and their labels."""
        images, labels = images.index_select(0, indices), labels.index_select(0, indices)
        if self.augment != Augment():
            source = (self._rows[rows][:, :, None] + self._columns[columns][:, None]).flatten(1)
            pixels = images.flatten(1, 2)
            images = pixels.gather(1, source[:, :, None].expand_as(pixels)).view_as(images)
            if labels.ndim > 1:
                labels = labels.flatten(1).gather(1, source).view_as(labels)
        pixels = images if images.is_floating_point() else images.float().div_(255)
        return pixels.permute(0, 3, 1, 2), labels.long()

    def _make_resident(self) -> tuple[Tensor, Tensor] | None:
        split = self.split
        if self.device.type == "cuda":
            if not fits_on(self.device, split.nbytes):
                return None
            if not isinstance(split, TensorSplit):
                split = decode_all(split, self.device, self.workers)
        if not isinstance(split, TensorSplit):
            return None
        images = split.images.permute(0, 2, 3, 1).contiguous()
        return images.to(self.device), split.labels.to(self.device)

    def _upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device)


def _shifted(length: int, shift: int) -> Tensor:
    """[2 * shift + 1, length]: `arange(length)` moved by each offset, mirrored at both ends."""
    padded = np.pad(np.arange(length), shift, mode="reflect")
    return torch.from_numpy(padded).unfold(0, length, 1).contiguous()
