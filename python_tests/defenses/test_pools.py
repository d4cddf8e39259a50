"""The two baselines, which train on pools of DeepFool perturbations."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sat_ext import FictitiousPlayLoss, FixedPoolLoss

EPS = 10 / 255


@pytest.mark.parametrize(
    ("kind", "options", "sizes"),
    [(FixedPoolLoss, {}, [2] * 6), (FictitiousPlayLoss, {"epochs": 4}, [2, 2, 4, 4, 4, 4])],
)
def test_images_draw_evenly_from_the_rounds_that_are_kept(watch, kind, options, sizes):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), torch.rand(2000, 3, 4, 4)
    y, grey, seen = model(x).argmax(1), torch.full_like(x, 0.5), watch(model)
    options |= {"pool_size": 2, "pool_epochs": 2, "pool_images": 64, "pool_passes": 1}
    criterion, pools = kind(model, EPS, 1.0, data=(x, y), **options), []
    for size in sizes:
        criterion(grey, y).backward()  # As many images as an epoch has.
        deltas, counts = (seen[-1] - grey).unique(dim=0, return_counts=True)
        assert (counts / 2000).tolist() == pytest.approx([1 / size] * size, abs=0.04)
        assert deltas.abs().max() == pytest.approx(EPS, rel=1e-4)
        pools.append({tuple(delta.flatten().tolist()) for delta in deltas})
    assert pools[::2] == pools[1::2] and pools[0].isdisjoint(pools[4])
    assert pools[0] <= pools[2] if kind is FictitiousPlayLoss else pools[0].isdisjoint(pools[2])
    with torch.no_grad():
        assert criterion(x, y) > F.cross_entropy(model(x), y, label_smoothing=0.1)


def test_a_loader_is_refused_since_its_sampler_may_hold_images_back():
    loader = DataLoader(TensorDataset(torch.rand(4, 3, 4, 4), torch.zeros(4).long()))
    with pytest.raises(TypeError, match="pass the Dataset"):
        FixedPoolLoss(nn.Conv2d(3, 2, 4), EPS, data=loader)
