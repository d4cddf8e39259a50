import threading

import pytest
import torch
import torch.nn.functional as F

from sat_ext.data import Augment, Loader, Split, TensorSplit

AUGMENT = Augment(shift=2, flip=True)


def examples(count, *, dense=False, channels=3):
    """Labelled by position, or with the first channel as the mask."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (count, channels, 6, 7), dtype=torch.uint8, generator=generator)
    return TensorSplit(images, images[:, 0] if dense else torch.arange(count))


class Streamed(Split):
    def __init__(self, source, broken=None):
        self.source, self.shape, self.broken, self.reads = source, source.shape, broken, []

    def __len__(self):
        return len(self.source)

    def read(self, index):
        if index == self.broken:
            raise ValueError("7.png: damaged")
        self.reads.append(index)
        return self.source.read(index)

    def subset(self, indices):
        return Streamed(self.source.subset(indices))


def assert_same(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("channels", [1, 3])
def test_an_epoch_has_each_example_once_less_a_ragged_end(device, channels):
    split = examples(22, channels=channels)
    loader = Loader(split, 4, device=device)
    batches = list(loader.epoch(0))
    assert len(batches) == len(loader) == 5
    assert len(torch.cat([y for _, y in batches]).unique()) == 20
    for x, y in batches:
        assert x.is_contiguous(memory_format=torch.channels_last)
        assert (x.device, y.device, y.dtype) == (device, device, torch.int64)
        torch.testing.assert_close(x.cpu(), split.images[y.cpu()] / 255)


@pytest.mark.parametrize("augment", [AUGMENT, Augment(shift=1), Augment(flip=True)])
def test_augmentation_gives_every_mirrored_crop_and_nothing_else(device, augment):
    split, shift = examples(1), augment.shift
    padded = F.pad(split.images[0].float(), [shift] * 4, mode="reflect")
    offsets = range(2 * shift + 1)
    crops = [padded[:, top : top + 6, left : left + 7] for top in offsets for left in offsets]
    crops += [crop.flip(2) for crop in crops if augment.flip]
    [(x, _)] = Loader(split, 1000, augment=augment, device=device).epoch(0)
    assert torch.equal((x.cpu() * 255).round().unique(dim=0), torch.stack(crops).unique(dim=0))


def test_masks_move_with_their_images(device):
    [(x, y)] = Loader(examples(16, dense=True), 16, augment=AUGMENT, device=device).epoch(0)
    assert torch.equal((x[:, 0] * 255).round().long(), y)


def test_batches_depend_on_seed_and_epoch_alone():
    def epoch(seed, number, start=0):
        return list(Loader(examples(20), 4, augment=AUGMENT, seed=seed).epoch(number, start))

    state = torch.get_rng_state()
    expected = epoch(1, 2)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert_same(epoch(1, 2), expected)
    assert_same(epoch(1, 2, start=3), expected[3:])
    assert epoch(1, 2, start=5) == []
    for other in (epoch(2, 1), epoch(1, 3), epoch(0, 2)):
        assert not torch.equal(other[0][1], expected[0][1])


@pytest.mark.parametrize("count", [3, 27])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("workers", [None, 0, 1, 3])
def test_ranks_and_workers_see_what_one_process_would(device, count, dense, workers):
    split = examples(count, dense=dense)
    source = split if workers is None else Streamed(split)
    options = {"augment": AUGMENT, "device": device}
    ranks = [
        Loader(source, 8, rank=rank, world=2, workers=workers, **options).epoch(1)
        for rank in range(2)
    ]
    joined = [
        (torch.cat([x0, x1]), torch.cat([y0, y1]))
        for (x0, y0), (x1, y1) in zip(*ranks, strict=True)
    ]
    assert_same(joined, Loader(split, 8, **options).epoch(1))


def test_a_small_split_is_repeated_evenly():
    [(_, y)] = Loader(examples(3), 7).epoch(0)
    assert sorted(y.bincount().tolist()) == [2, 2, 3]


def test_streaming_reads_a_bounded_way_ahead_and_stops_its_workers():
    split, threads = Streamed(examples(400)), threading.active_count()
    batches = Loader(split, 4, workers=2).epoch(0, start=50)
    next(batches)
    batches.close()
    assert 4 <= len(split.reads) <= 12
    assert threading.active_count() == threads


def test_a_workers_error_arrives_unchanged():
    with pytest.raises(ValueError, match=r"^7\.png: damaged$"):
        list(Loader(Streamed(examples(8), broken=7), 4).epoch(0))


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (8, {"world": 3}, "multiple of the 3 processes"),
        (8, {"rank": 2, "world": 2}, "rank 2"),
        (8, {"augment": Augment(shift=6)}, "cannot shift"),
        (0, {}, "no images"),
    ],
)
def test_bad_settings_are_refused(count, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(examples(count), 4, **options)
