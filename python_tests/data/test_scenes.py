import torch

from sat_ext.data import TensorSplit
from sat_ext.data.scenes import compose, fashion_scenes


def test_masks_mark_exactly_the_articles():
    """White 4x6 trousers, which are brighter than any wall and too small to overlap."""
    images = torch.zeros(1, 1, 28, 28, dtype=torch.uint8)
    images[..., 10:14, 10:16] = 255
    scenes = compose(TensorSplit(images, torch.tensor([1])), 20, seed=0)
    trousers = scenes.labels == 3
    assert trousers.sum((1, 2)).tolist() == [3 * 4 * 6] * 20
    assert torch.equal(trousers, scenes.images.amin(1) >= 0.55 * 255 - 1)
    assert (scenes.labels[:, 0] == 0).all() and (scenes.labels[:, -1] == 1).all()


def test_scenes_are_repeatable_and_show_every_class():
    first = fashion_scenes(30, 10)
    torch.manual_seed(5)
    assert torch.equal(first.train.images, fashion_scenes(30, 10).train.images)
    assert first.train.labels.unique().tolist() == list(range(len(first.palette)))
    assert (len(first.train), len(first.test), first.shape) == (30, 10, (3, 40, 80))
