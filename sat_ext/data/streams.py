"""Passes over data that is not one tensor: a `Split`, a `Dataset`, a `DataLoader` or a list."""

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from itertools import islice
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    default_collate,
)

from sat_ext.data.batches import Batch, as_batch, collate
from sat_ext.data.splits import Split
from sat_ext.data.workers import read_ahead

# An attack draws up to this many batches at once, and they are decoded while it takes its steps.
_BATCHES_AHEAD = 4


class Stream(NamedTuple):
    read: Callable[[bool], Iterable[Any]]
    """Makes one pass, which is shuffled if the argument says so and the data allows it."""
    size: int | None = None
    """The number of examples in a pass, where it is known without making one."""

    def batches(self, shuffle: bool = False) -> Iterator[Batch]:
        return map(as_batch, self.read(shuffle))

    def endless(self) -> Iterator[Batch]:
        while True:
            yield from self.batches(shuffle=True)


def open_stream(data: Any, mine: slice, batch_size: Callable[[torch.Size], int]) -> Stream:
    """The examples of `data` that `mine` picks. A `Split` gives its images as it stores them."""
    if isinstance(data, Iterator):
        raise TypeError("the data is an iterator, which runs out: pass a Dataset or a DataLoader")
    if isinstance(data, IterableDataset):
        return Stream(lambda _: (collate([e]) for e in islice(data, mine.start, None, mine.step)))
    if isinstance(data, DataLoader):  # Under several ranks, its sampler does the sharding.
        return _from_loader(data)
    # Hugging Face's data sets are no `Dataset`s, but they have this method of one.
    if isinstance(data, Sized) and (isinstance(data, Dataset) or hasattr(data, "__getitems__")):
        read = data.read if isinstance(data, Split) else partial(getitem, data)
        indices = list(range(len(data)))[mine]
        size = batch_size(collate([read(0)])[0].shape[1:]) if indices else 1
        return _from_examples(read, indices, size, collate, _may_use_threads(data))
    if isinstance(data, Iterable) and not isinstance(data, str):
        return Stream(lambda _: islice(data, mine.start, None, mine.step))
    raise TypeError(f"data must be (x, y), a Dataset or a DataLoader, not {type(data).__name__}")


def _from_loader(loader: DataLoader[Any]) -> Stream:
    """Rebuilt around the same examples, so that `drop_last` loses none and a draw is shuffled."""
    dataset, size = loader.dataset, loader.batch_size
    if not size or isinstance(dataset, IterableDataset):
        return Stream(lambda _: loader)
    indices = _sampled(loader.sampler)
    gather = collate if loader.collate_fn is default_collate else loader.collate_fn
    if not loader.num_workers and _may_use_threads(dataset):
        return _from_examples(dataset.__getitem__, indices, size, gather, threads=True)

    def read(shuffle: bool) -> Iterable[Any]:
        with torch.device("cpu"):  # A loader draws its seed on the default device.
            rebuilt = DataLoader(
                dataset,
                size,
                sampler=_ordered(indices, shuffle),
                num_workers=loader.num_workers,
                collate_fn=gather,
                worker_init_fn=loader.worker_init_fn,
                generator=torch.Generator(),  # Reading in order leaves the caller's seed alone.
            )
            return iter(rebuilt)

    return Stream(read, len(indices))


def _from_examples(
    example: Callable[[int], Any],
    indices: list[int],
    size: int,
    gather: Callable[[list[Any]], Any],
    threads: bool,
) -> Stream:
    def read(shuffle: bool) -> Iterator[Any]:
        ahead = max(_BATCHES_AHEAD * size, 16)
        examples = read_ahead(example, _ordered(indices, shuffle), None if threads else 0, ahead)
        while batch := list(islice(examples, size)):
            yield gather(batch)

    return Stream(read, len(indices))


def _may_use_threads(data: Any) -> bool:
    """Whether several threads read the same examples as one would.

    A caller's own class may share one open file among all its examples, and random transforms
    would take their numbers in a different order on every run.
    """
    inner = data
    while type(inner) is Subset:
        inner = inner.dataset
    if isinstance(inner, Split):
        return True
    if not type(inner).__module__.startswith("torchvision.datasets.") or not len(data):
        return False
    with torch.random.fork_rng([]):
        before = torch.get_rng_state()
        data[0]
        return torch.equal(before, torch.get_rng_state())


def _ordered(indices: list[int], shuffle: bool) -> list[int]:
    if not shuffle:
        return indices
    return [indices[i] for i in torch.randperm(len(indices), device="cpu").tolist()]


def _sampled(sampler: Iterable[int]) -> list[int]:
    if type(sampler) is DistributedSampler:  # It would even out the ranks with repeats.
        return list(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return list(sampler)
