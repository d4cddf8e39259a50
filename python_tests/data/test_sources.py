import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from sat_ext.data import TensorSplit, sources
from sat_ext.data.sources import Source

CPU = torch.device("cpu")
Y = torch.arange(23)
BYTES = Y.to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 1, 2, 2)
X = BYTES / 255


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


FORMS = {
    "pair": (X, Y),
    "split": TensorSplit(BYTES, Y),
    "dataset": TensorDataset(X, Y),
    "loader": DataLoader(TensorDataset(X, Y), 5, shuffle=True, drop_last=True),
    "stream": Stream(),
    "batches": list(zip(X.split(12), Y.split(12), strict=True)),
}


def labels(batches):
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    assert torch.equal(x, X[y])
    return sorted(y.tolist())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_every_form_gives_every_example_once_a_pass(monkeypatch, form, memory):
    monkeypatch.setattr(sources, "_MEMORY", memory)
    source = Source(FORMS[form], CPU).keep()
    assert labels(source.batches()) == Y.tolist()
    assert all(len(x) % 4 == 0 for x, _ in list(source.batches(4))[:-1])
    assert labels(source.batches(4)) == Y.tolist()
    assert labels(source.draw(count) for count in (7, 30, 9)) == sorted(Y.tolist() * 2)


def test_a_loaders_sampler_is_respected():
    loader = DataLoader(TensorDataset(X, Y), 2, sampler=SubsetRandomSampler([3, 9, 11]))
    assert labels([Source(loader, CPU).keep().draw(6)]) == [3, 3, 9, 9, 11, 11]


@pytest.mark.parametrize("form", ["pair", "split", "dataset", "stream", "batches"])
def test_shards_partition_the_data(form):
    shards = [labels(Source(FORMS[form], CPU, (rank, 2)).batches()) for rank in range(2)]
    assert sorted(shards[0] + shards[1]) == Y.tolist()


def test_a_distributed_samplers_padding_is_left_out():
    data = TensorDataset(X, Y)
    loaders = [DataLoader(data, 4, sampler=DistributedSampler(data, 3, rank)) for rank in range(3)]
    assert labels(b for loader in loaders for b in Source(loader, CPU).batches()) == Y.tolist()


def test_held_out_examples_are_never_drawn():
    source = Source((X, Y), CPU)
    source.draw(2)
    held = source.hold_out(100)
    assert len(held[0]) == 4 and labels([held, source.draw(19)]) == Y.tolist()


@pytest.mark.parametrize("data", [X, (X, None), TensorDataset(X), TensorSplit(BYTES, Y * 0 - 1)])
def test_data_without_labels(data):
    source = Source(data, CPU)
    x, y = next(source.batches())
    assert not source.labelled and y is None and torch.equal(x, X)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (iter([(X, Y)]), "iterator"),
        ("photos/", "not str"),
        ((X.numpy(), Y.numpy()), "as tensors"),
        ((X, Y[:5]), "23 images"),
        ([(X, Y), (X[..., :1], Y)], "one size"),
        (Subset([(X[0], 0), (X[1, :, :1], 1)], [0, 1]), "one size"),
    ],
)
def test_bad_data_is_named(data, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Source(data, CPU).keep()
