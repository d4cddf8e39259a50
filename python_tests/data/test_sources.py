import gc
import threading
import weakref

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from sat_ext.data import Split, TensorSplit, sources
from sat_ext.data.sources import Source

CPU = torch.device("cpu")
Y = torch.arange(23)
BYTES = Y.to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 1, 2, 2)
X = BYTES / 255


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Lazy(Split):
    shape = (1, 2, 2)

    def __len__(self):
        return len(Y)

    def read(self, index):
        return BYTES[index], Y[index]

    def subset(self, indices):
        raise NotImplementedError


class Rows(Dataset):
    """As Hugging Face's data sets give them, with a key that cannot be collated."""

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return {"image": object(), "pixel_values": X[index], "label": index}


FORMS = {
    "dict": {"pixel_values": X, "labels": Y},
    "dicts": Rows(),
    "dict loader": DataLoader(Rows(), 5),
    "dict batches": [{"image": X[rows], "label": rows.tolist()} for rows in Y.split(12)],
    "lazy split": Lazy(),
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
        ({"image": X, "pixel_values": X, "label": Y}, "keys .'image', 'pixel_values', 'label'"),
        ({"image": X, "label": Y, "mask": Y}, "cannot tell"),
        ({"img": X, "fine_label": Y}, "cannot tell.*fine_label"),
        ((X, ["cat"] * 23), "labels must be numbers.*cat"),
        ([(X, Y), (X[..., :1], Y)], "one size"),
        (Subset([(X[0], 0), (X[1, :, :1], 1)], [0, 1]), "one size"),
    ],
)
def test_bad_data_is_named(data, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Source(data, CPU).keep()


@pytest.mark.parametrize("y", [Y.bool(), Y.half(), torch.eye(23) * 0.9, torch.eye(23).bool()])
@pytest.mark.parametrize("form", [tuple, lambda pair: TensorDataset(*pair)])
def test_labels_pass_through_untouched(y, form):
    _, found = next(Source(form((X, y)), CPU).batches())
    torch.testing.assert_close(found, y, rtol=0, atol=0)


def test_the_size_is_known_without_a_pass():
    sizes = {form: Source(data, CPU).size for form, data in FORMS.items()}
    unknown = {"stream", "batches", "dict batches"}
    assert sizes == {form: None if form in unknown else 23 for form in FORMS}
    assert Source(Lazy(), CPU, (1, 2)).size == 11


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_a_dropped_source_is_freed_without_the_collector(monkeypatch, form, memory):
    monkeypatch.setattr(sources, "_MEMORY", memory)
    threads = threading.active_count()
    gc.disable()
    try:
        source = Source(FORMS[form], CPU).keep()
        source.draw(3)
        alive = weakref.ref(source)
        del source
        assert alive() is None and threading.active_count() <= threads
    finally:
        gc.enable()


def test_a_streamed_split_is_decoded_by_several_threads_at_once(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    source, both = Source(Lazy(), CPU), threading.Barrier(2, timeout=30)

    class Gated:
        def __getitem__(self, index):
            if index in (3, 4):
                both.wait()
            return X[index].mul(255).round().byte()

    monkeypatch.setitem(globals(), "BYTES", Gated())
    assert labels(source.batches()) == Y.tolist()


@pytest.mark.parametrize("flips", [False, True])
def test_torchvisions_folders_use_threads_unless_they_draw_numbers(write, tmp_path, flips):
    from torchvision import datasets, transforms

    for index in range(6):
        write(f"{index % 2}/{index}.png")
    threads = set()
    steps = [transforms.ToTensor(), lambda x: threads.add(threading.get_ident()) or x]
    steps += [transforms.RandomHorizontalFlip()] * flips
    source = Source(datasets.ImageFolder(tmp_path, transforms.Compose(steps)), CPU)
    assert next(source.batches())[1].tolist() == [0, 0, 0, 1, 1, 1]
    assert (threads == {threading.get_ident()}) == flips


@pytest.mark.cuda
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("memory", [0, 1 << 20])
@pytest.mark.parametrize("room", [False, True])
def test_handing_out_examples_never_waits_for_the_gpu(monkeypatch, form, memory, room):
    monkeypatch.setattr(sources, "_MEMORY", memory)
    monkeypatch.setattr(sources, "fits_on", lambda *_: room)
    source = Source(FORMS[form], torch.device("cuda")).keep()
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = [*source.batches(), source.draw(5), source.hold_out(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for x, y in batches:
        assert x.is_cuda and y.is_cuda
        torch.testing.assert_close(x.cpu(), X[y.cpu()])


@pytest.mark.cuda
def test_data_stays_on_the_gpu_only_where_it_leaves_room(monkeypatch):
    device, x = torch.device("cuda"), torch.zeros(64, 1, 64, 64)
    before = torch.cuda.memory_allocated()
    for free, kept in ((3 * x.nbytes, False), (5 * x.nbytes, True)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, free))
        monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
        source = Source(x, device).keep()
        assert (torch.cuda.memory_allocated() - before >= x.nbytes) == kept
        del source
        assert torch.cuda.memory_allocated() <= before
