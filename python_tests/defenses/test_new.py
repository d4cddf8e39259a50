"""A new defense is one class and one line of the registry."""

import pytest
import torch
from torch import nn

import sat_ext
from sat_ext import defenses
from sat_ext.data import Splits, TensorSplit
from sat_ext.defenses import Criterion
from sat_ext.registry import DEFENSES
from sat_ext.sweep.cells import distinct_cells
from sat_ext.training import settings
from sat_ext.training.settings import Settings


class NoiseLoss(Criterion):
    command_defaults = {"eps": 8 / 255}  # noqa: RUF012

    def __init__(self, model, eps=None, sigma=0.5, **options):
        super().__init__(model, eps, sigma, **options)

    def perturb(self, x, y, ball):
        return ball.apply(x, ball.start(len(x)), 1)


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(defenses.criterion, "NoiseLoss", NoiseLoss, raising=False)
    monkeypatch.setitem(DEFENSES._homes, "noise", "criterion:NoiseLoss")
    settings._schema.cache_clear()
    yield
    settings._schema.cache_clear()


def test_the_trainer_and_the_sweep_take_it_with_its_own_defaults(registered, watch):
    images, labels = torch.randint(50, 200, (16, 1, 8, 8), dtype=torch.uint8), torch.arange(8) % 2
    splits = (TensorSplit(half, labels) for half in images.chunk(2))
    data, model = Splits("random", *splits, ("a", "b")), nn.Conv2d(1, 2, 8)
    seen = watch(model)
    entry = sat_ext.train(model, data, Settings("noise", epochs=1, batch_size=8))
    assert (entry["settings"]["eps"], entry["settings"]["sigma"]) == (8 / 255, 0.5)
    clean, noisy = seen[-1].chunk(2)
    assert (noisy - clean).abs().max() * 255 == pytest.approx(8, abs=0.2)
    grid = [(Settings("noise", steps=steps), ("steps",)) for steps in (1, 2)]
    assert list(distinct_cells(grid, data)) == ["noise-sigma0.5-eps8"]
