"""A caller's data, whatever its form, as batches in order or drawn at random."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import cached_property
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

from sat_ext.data.splits import Split, TensorSplit

Batch = tuple[Tensor, Tensor | None]
Data = Tensor | Batch | Dataset[Any] | Iterable[Any]
"""`(x, y)` or `x` alone, or a `Dataset` or `DataLoader` of them."""

# Small enough for a large model's activations, large enough to keep a GPU busy.
_BATCH_ELEMENTS = {"cpu": 1 << 18, "other": 1 << 23}
_MEMORY = 2 << 30


class Source:
    """Reads data on demand. With `shard=(rank, world)`, only every `world`-th example."""

    def __init__(self, data: Data, device: torch.device, shard: tuple[int, int] = (0, 1)) -> None:
        self.device = device
        self._tensors: Batch | None = None
        self._divisor, self._drops_labels = 1, False
        self._order = torch.empty(0, dtype=torch.int64)
        self._drawn: list[Batch] = []
        self._draws = self._endless()
        mine = slice(shard[0], None, shard[1])
        if isinstance(data, TensorSplit):
            self._tensors, self._divisor = _rows(_as_batch((data.images, data.labels)), mine), 255
        elif isinstance(data, Tensor) or _is_pair(data):
            self._tensors = _rows(_as_batch(data), mine)
        else:
            self._read = _reader(data, mine, self._batch_size)
        first = next(self.batches(), None)
        if first is None:
            whose = f" for rank {shard[0]} of {shard[1]}" if shard[1] > 1 else ""
            raise ValueError(f"the data holds no images{whose}")
        self.example = first[0][:1]
        """One image, as a batch."""
        # A `Split` has no other way than -1 to say that it has no labels.
        self.labelled = first[1] is not None and not (
            isinstance(data, Split) and data[0][1].max() < 0
        )
        self._drops_labels = not self.labelled

    def batches(self, multiple: int = 1) -> Iterator[Batch]:
        """Every example once, in order, on the device; all batches but the last in `multiple`s."""
        reads = map(_as_batch, self._read(False)) if self._tensors is None else [self._tensors]
        rest: Batch | None = None
        for batch in reads:
            batch = batch if rest is None else _joined([rest, batch])
            size = max(self._batch_size(batch[0].shape[1:]) // multiple, 1) * multiple
            whole = len(batch[0]) // multiple * multiple
            for start in range(0, whole, size):
                yield self._finish(_rows(batch, slice(start, min(start + size, whole))))
            rest = _rows(batch, slice(whole, None)) if whole < len(batch[0]) else None
        if rest is not None:
            yield self._finish(rest)

    def draw(self, count: int) -> Batch:
        """The next `count` examples of an endless run of shuffled passes."""
        if self._tensors is not None:
            return self._finish(_rows(self._tensors, self._next_indices(count)))
        while sum(len(x) for x, _ in self._drawn) < count:
            self._drawn.append(next(self._draws))
        drawn = _joined(self._drawn)
        self._drawn = [_rows(drawn, slice(count, None))]
        return self._finish(_rows(drawn, slice(count)))

    def keep(self) -> "Source":
        """Hold the data in memory if it fits, since an attack goes over it many times."""
        if self._tensors is None:
            parts, size = [], 0
            for batch in map(_as_batch, self._read(False)):
                parts.append(batch)
                size += sum(part.nbytes for part in batch if part is not None)
                if size > _MEMORY:
                    return self
            self._tensors = _joined(parts)
        x, y = self._tensors
        if x.nbytes <= _MEMORY:
            self._tensors = x.to(self.device), None if y is None else y.to(self.device)
        return self

    def hold_out(self, count: int) -> Batch:
        """Draw examples that later draws leave out: a fifth at most of data held in memory."""
        if self._tensors is None:  # So large that they would hardly come up again.
            return self.draw(count)
        total = len(self._pool)
        if total < 5:
            return self.draw(total)
        shuffled = self._pool[torch.randperm(total)]
        count = min(count, total // 5)
        self._pool, self._order = shuffled[count:], shuffled[:0]
        return self._finish(_rows(self._tensors, shuffled[:count]))

    def label(self, predict: Callable[[Tensor], Tensor]) -> None:
        """Give labels to unlabelled data that is held in memory."""
        assert self._tensors is not None
        self._tensors = (
            self._tensors[0],
            torch.cat([predict(x) for x, _ in self.batches()]).to(self._tensors[0].device),
        )
        self._drops_labels = False

    @cached_property
    def _pool(self) -> Tensor:
        return torch.arange(self.count or 0)

    @property
    def count(self) -> int | None:
        """The number of examples, if they are in memory."""
        return None if self._tensors is None else len(self._tensors[0])

    def _next_indices(self, count: int) -> Tensor:
        while len(self._order) < count:
            self._order = torch.cat([self._order, self._pool[torch.randperm(len(self._pool))]])
        indices, self._order = self._order[:count], self._order[count:]
        return indices

    def _endless(self) -> Iterator[Batch]:
        while True:
            yield from map(_as_batch, self._read(True))

    def _batch_size(self, shape: torch.Size) -> int:
        elements = _BATCH_ELEMENTS["cpu" if self.device.type == "cpu" else "other"]
        return min(max(elements // max(shape.numel(), 1), 1), 1024)

    def _finish(self, batch: Batch) -> Batch:
        x, y = batch
        x = x.detach().to(self.device)
        y = None if y is None or self._drops_labels else y.to(self.device)
        return x if self._divisor == 1 else x / self._divisor, y


def _reader(
    data: Any, mine: slice, batch_size: Callable[[torch.Size], int]
) -> Callable[[bool], Iterable[Any]]:
    """A function from `shuffle` to one pass over `data`, in batches."""
    if isinstance(data, Iterator):
        raise TypeError("the data is an iterator, which runs out: pass a Dataset or a DataLoader")
    if isinstance(data, IterableDataset):
        return lambda _: islice(DataLoader(data), mine.start, None, mine.step)
    if isinstance(data, Dataset) and isinstance(data, Sized):
        indices = list(range(len(data)))[mine]
        size = batch_size(_as_batch(data[0], single=True)[0].shape) if indices else 1
        options: dict[str, Any] = {"dataset": data, "batch_size": size, "collate_fn": _collate}
    elif isinstance(data, DataLoader):  # Under several ranks, its sampler does the sharding.
        if not data.batch_size or isinstance(data.dataset, IterableDataset):
            return lambda _: data
        # Rebuilt around the same examples, so that `drop_last` loses none and a draw is shuffled.
        indices = _sampled(data.sampler)
        names = ("dataset", "batch_size", "collate_fn", "num_workers", "worker_init_fn")
        options = {name: getattr(data, name) for name in names}
    elif isinstance(data, Iterable) and not isinstance(data, str | Mapping):
        return lambda _: islice(data, mine.start, None, mine.step)
    else:
        raise TypeError(
            f"data must be (x, y), a Dataset or a DataLoader, not {type(data).__name__}"
        )

    def read(shuffle: bool) -> Iterable[Any]:
        order = [indices[i] for i in torch.randperm(len(indices)).tolist()] if shuffle else indices
        # With a generator of its own, reading in order leaves the caller's seed alone.
        return DataLoader(sampler=order, generator=torch.Generator(), **options)

    return read


def _sampled(sampler: Iterable[int]) -> list[int]:
    if type(sampler) is DistributedSampler:  # It would even out the ranks with repeats.
        return list(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return list(sampler)


def _collate(items: list[Any]) -> Any:
    _require_one_size({_as_batch(item, single=True)[0].shape for item in items})
    return default_collate(items)


def _require_one_size(shapes: set[torch.Size]) -> None:
    if len(shapes) > 1:
        sizes = " and ".join(str(list(shape)) for shape in sorted(shapes)[:2])
        raise ValueError(f"the images must be of one size, not {sizes}")


def _is_pair(data: Any) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor)


def _as_batch(item: Any, single: bool = False) -> Batch:
    x, y, *_ = chain(item if isinstance(item, tuple | list) else [item], [None])
    if not isinstance(x, Tensor):
        raise TypeError(f"the data must give images as tensors, not {type(x).__name__}")
    if y is None or single:
        return x, None
    y = torch.as_tensor(y)
    if y.ndim == 0 or len(y) != len(x):
        raise ValueError(f"got {len(x)} images, but labels of shape {list(y.shape)}")
    return x, y


def _rows(batch: Batch, rows: slice | Tensor) -> Batch:
    x, y = batch
    return x[rows], None if y is None else y[rows]


def _joined(batches: list[Batch]) -> Batch:
    xs, ys = zip(*batches, strict=True)
    _require_one_size({x.shape[1:] for x in xs})
    return torch.cat(xs), None if ys[0] is None else torch.cat(ys)
