"""A caller's data, whatever its form, as batches in order or drawn at random."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset

from sat_ext.data.batches import Batch, as_batch, joined, nbytes, rows
from sat_ext.data.splits import Split, TensorSplit, as_pixels
from sat_ext.data.streams import open_stream
from sat_ext.runtime.transfer import fits_on, upload

Data = Tensor | Batch | Mapping[str, Any] | Dataset[Any] | Iterable[Any]
"""`(x, y)`, `x` alone or a dict of the two, or a `Dataset` or `DataLoader` of any of these."""

# Small enough for a large model's activations, large enough to keep a GPU busy.
_BATCH_ELEMENTS = {"cpu": 1 << 18, "other": 1 << 23}
_MEMORY = 2 << 30


class Source:
    """Reads data on demand. With `shard=(rank, world)`, only every `world`-th example.

    Handing out examples never waits for a GPU. Nothing that a source holds refers back to it, so
    its memory is freed as soon as it is dropped.
    """

    def __init__(self, data: Data, device: torch.device, shard: tuple[int, int] = (0, 1)) -> None:
        self.device = device
        self._tensors: Batch | None = None
        self._from_split = isinstance(data, Split)
        self._order = torch.empty(0, dtype=torch.int64, device="cpu")
        self._drawn: list[Batch] = []
        mine = slice(shard[0], None, shard[1])
        whole = (data.images, data.labels) if isinstance(data, TensorSplit) else data
        if isinstance(whole, Tensor | Mapping) or _is_pair(whole):
            self._tensors = rows(as_batch(whole), mine)
        else:
            self._stream = open_stream(data, mine, partial(_batch_size, device))
            self._draws = self._stream.endless()
        first = next((batch for batch in self._stored() if len(batch[0])), None)
        if first is None:
            whose = f" for rank {shard[0]} of {shard[1]}" if shard[1] > 1 else ""
            raise ValueError(f"the data holds no images{whose}")
        _, y = first = rows(first, slice(1))
        self._example_bytes = nbytes(first)
        # A `Split` has no other way than -1 to say that it has no labels.
        self.labelled = y is not None and not (self._from_split and bool(y.max() < 0))
        self._gives_labels = self.labelled
        self.example = self._finish(first)[0].clone()
        """One image, as a batch."""

    @property
    def count(self) -> int | None:
        """The number of examples, if they are in memory."""
        return None if self._tensors is None else len(self._tensors[0])

    @property
    def size(self) -> int | None:
        """The number of examples, in memory or not, unless only a whole pass would tell."""
        return self.count or self._stream.size

    def batches(self, multiple: int = 1) -> Iterator[Batch]:
        """Every example once, in order, on the device; all batches but the last in `multiple`s."""
        rest: Batch | None = None
        for batch in self._stored():
            batch = batch if rest is None else joined([rest, batch])
            size = max(_batch_size(self.device, batch[0].shape[1:]) // multiple, 1) * multiple
            whole = len(batch[0]) // multiple * multiple
            for start in range(0, whole, size):
                yield self._finish(rows(batch, slice(start, min(start + size, whole))))
            rest = rows(batch, slice(whole, None)) if whole < len(batch[0]) else None
        if rest is not None:
            yield self._finish(rest)

    def draw(self, count: int) -> Batch:
        """The next `count` examples of an endless run of shuffled passes."""
        if self._tensors is not None:
            return self._finish(rows(self._tensors, self._next_indices(count)))
        while sum(len(x) for x, _ in self._drawn) < count:
            self._drawn.append(next(self._draws))
        drawn = joined(self._drawn)
        self._drawn = [rows(drawn, slice(count, None))]
        return self._finish(rows(drawn, slice(count)))

    def keep(self) -> "Source":
        """Hold the data in memory and on the device if it fits, for an attack's many passes."""
        if self._tensors is None:
            if (self.size or 0) * self._example_bytes > _MEMORY:
                return self
            parts, total = [], 0
            for batch in self._stream.batches():
                parts.append(batch)
                total += nbytes(batch)
                if total > _MEMORY:
                    return self
            self._tensors = joined(parts)
        if fits_on(self.device, nbytes(self._tensors)):
            self._tensors = tree_map_only(
                Tensor, lambda t: t.detach().to(self.device), self._tensors
            )
        return self

    def hold_out(self, count: int) -> Batch:
        """Draw examples that later draws leave out: a fifth at most of data held in memory."""
        if self._tensors is None:  # So large that they would hardly come up again.
            return self.draw(count)
        total = len(self._pool)
        if total < 5:
            return self.draw(total)
        shuffled = self._shuffled_pool()
        count = min(count, total // 5)
        self._pool, self._order = shuffled[count:], shuffled[:0]
        return self._finish(rows(self._tensors, shuffled[:count]))

    def label(self, predict: Callable[[Tensor], Tensor]) -> None:
        """Give labels to unlabelled data that is held in memory."""
        assert self._tensors is not None
        images = self._tensors[0]
        labels = torch.cat([predict(x) for x, _ in self.batches()])
        self._tensors, self._gives_labels = (images, labels.to(images.device)), True

    @cached_property
    def _pool(self) -> Tensor:
        return torch.arange(self.count or 0, device="cpu")

    def _shuffled_pool(self) -> Tensor:
        return self._pool[torch.randperm(len(self._pool), device="cpu")]

    def _next_indices(self, count: int) -> Tensor:
        while len(self._order) < count:
            self._order = torch.cat([self._order, self._shuffled_pool()])
        indices, self._order = self._order[:count], self._order[count:]
        return indices

    def _stored(self) -> Iterable[Batch]:
        return self._stream.batches() if self._tensors is None else [self._tensors]

    def _finish(self, batch: Batch) -> Batch:
        x, y = batch
        x = upload(x.detach(), self.device)
        y = (
            tree_map_only(Tensor, partial(upload, device=self.device), y)
            if self._gives_labels
            else None
        )
        return as_pixels(x) if self._from_split else x, y


def _batch_size(device: torch.device, shape: torch.Size) -> int:
    elements = _BATCH_ELEMENTS["cpu" if device.type == "cpu" else "other"]
    return min(max(elements // max(shape.numel(), 1), 1), 1024)


def _is_pair(data: Any) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor)
