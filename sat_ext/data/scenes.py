"""Shop windows for segmentation, composed from the embedded sample's articles."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from sat_ext.data.sample import fashion_sample
from sat_ext.data.splits import Augment, Splits, TensorSplit

_COLOURS = {
    "wall": (222, 226, 233),
    "floor": (140, 128, 118),
    "top or dress": (213, 94, 0),
    "trousers": (0, 114, 178),
    "shoe": (240, 200, 50),
    "bag": (0, 158, 115),
}
_WALL, _FLOOR, _TOP, _TROUSERS, _SHOE, _BAG = range(6)
# In the order of FASHION_CLASSES. Outlines alone do not tell a shirt from a coat.
_CLASS_OF = (_TOP, _TROUSERS, _TOP, _TOP, _TOP, _SHOE, _TOP, _SHOE, _BAG, _SHOE)
_HEIGHT, _WIDTH, _SIDE, _ARTICLES = 40, 80, 28, 3


def fashion_scenes(train: int = 1500, test: int = 200) -> Splits:
    """That many scenes, always the same ones. Each split shows only its own split's articles."""
    sample = fashion_sample()
    assert isinstance(sample.train, TensorSplit) and isinstance(sample.test, TensorSplit)
    with torch.device("cpu"):  # Whatever the default device, as the generator is the CPU's.
        splits = compose(sample.train, train, seed=0), compose(sample.test, test, seed=1)
    return Splits(
        "fashion-scenes",
        *splits,
        tuple(_COLOURS),
        dense=True,
        augment=Augment(flip=True),
        palette=tuple(_COLOURS.values()),
    )


def compose(articles: TensorSplit, count: int, seed: int) -> TensorSplit:
    """Scenes of three tinted articles each, before a wall and a floor, with their masks."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(low, high, generator=generator)

    rows = torch.arange(_HEIGHT).view(-1, 1).expand(-1, _WIDTH)
    masks = torch.where(rows >= uniform(0.6, 0.85, count, 1, 1) * _HEIGHT, _FLOOR, _WALL)
    wall, floor = (
        torch.tensor(colour).view(3, 1, 1) + uniform(-0.06, 0.06, count, 3, 1, 1)
        for colour in ((0.42, 0.45, 0.5), (0.42, 0.36, 0.3))
    )
    images = floor.where(masks[:, None] == _FLOOR, wall)
    images += uniform(-0.02, 0.02, count, 1, _HEIGHT, _WIDTH)

    classes = torch.tensor(_CLASS_OF)[articles.labels]
    rarity = 1 / classes.bincount()[classes]
    scenes, stride = torch.arange(count).view(-1, 1, 1), (_WIDTH - _SIDE) / _ARTICLES
    for place in range(_ARTICLES):
        drawn = torch.multinomial(rarity, count, replacement=True, generator=generator)
        grey = articles.images[drawn] / 255
        # Closing the outline fills the holes that dark prints would leave in it.
        inside = -max_pool2d(-max_pool2d((grey > 0.06).float(), 3, 1, 1), 3, 1, 1) > 0
        top = uniform(0, _HEIGHT - _SIDE + 1, count, 1, 1).long()
        left = ((1.25 * place + uniform(0, 0.5, count, 1, 1)) * stride).long()
        y, x = top + torch.arange(_SIDE).view(-1, 1), left + torch.arange(_SIDE)
        tinted = (0.3 + 0.7 * grey) * uniform(0.55, 1, count, 3, 1, 1)
        pixels = images.permute(0, 2, 3, 1)
        covered = pixels[scenes, y, x]
        pixels[scenes, y, x] = tinted.permute(0, 2, 3, 1).where(inside[:, 0, ..., None], covered)
        masks[scenes, y, x] = classes[drawn].view(-1, 1, 1).where(inside[:, 0], masks[scenes, y, x])
    return TensorSplit((images * 255).round().to(torch.uint8), masks.to(torch.uint8))
