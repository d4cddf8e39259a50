"""A data set and networks small enough to train in a blink."""

import pytest
import torch
from torch import nn

from sat_ext.data import Augment, Splits, TensorSplit


def _stripes(count, dense):
    """Class `c` has a bright row `2 * c`; as a mask, the bright pixels are class 1."""
    labels = torch.arange(count) % 3
    images = torch.randint(20, 120, (count, 3, 8, 8), dtype=torch.uint8)
    images[torch.arange(count), :, 2 * labels] += 110
    if dense:
        labels = (images[:, 0] >= 128).to(torch.uint8)
        labels[:, :, 0] = labels[0] = 255
    return TensorSplit(images, labels)


@pytest.fixture
def make_data():
    def make(dense=False, count=64):
        torch.manual_seed(1)
        splits = _stripes(count, dense), _stripes(30, dense)
        return Splits("stripes", *splits, ("a", "b", "c"), dense, Augment(flip=True))

    return make


@pytest.fixture
def data(make_data):
    return make_data()


@pytest.fixture
def make_model():
    def make(*extra):
        torch.manual_seed(2)
        stem = nn.Conv2d(3, 4, 3, padding=1)
        return nn.Sequential(stem, *extra, nn.ReLU(), nn.Flatten(), nn.Linear(256, 3))

    return make
