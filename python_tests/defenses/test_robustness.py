"""Each defense hardens a model against a fresh attack, by margins that no rounding can close."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from sat_ext import L2, Linf, evaluate, universal_attack
from sat_ext.defenses import PlainLoss


def examples(count):
    """A faint pattern always tells the class, and a bright square does nine times in ten."""
    y = torch.arange(count) % 4
    patterns = torch.randn(4, 1, 8, 8, generator=torch.Generator().manual_seed(0)).sign()
    x = 0.4 + 0.02 * patterns[y] + 0.02 * torch.randn(count, 1, 8, 8)
    shown = torch.where(torch.rand(count) < 0.87, y, torch.randint(4, (count,)))
    x.view(count, 2, 4, 2, 4)[torch.arange(count), shown // 2, :2, shown % 2, :2] += 0.4
    return x, y


def learn(criterion, x, y, epochs=12):
    optimizer = torch.optim.Adam(criterion.model.parameters(), 0.01)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            criterion(x[rows], y[rows]).backward()
            optimizer.step()


@pytest.mark.parametrize(("threat", "radius"), [(Linf(0.1), 0.032), (L2(0.6), 0.2)], ids=str)
def test_a_fresh_attack_fools_far_fewer_images(name, make, threat, radius):
    train, fit, test = examples(512), examples(256), examples(512)
    plain = nn.Sequential(nn.GroupNorm(1, 1, affine=False), nn.Flatten(), nn.Linear(64, 4))
    learn(PlainLoss(plain, label_smoothing=0), *train)
    hardened = copy.deepcopy(plain)
    learn(PlainLoss(plain, label_smoothing=0), *train)  # So that both learn for as long.
    options = {"threat": threat, "label_smoothing": 0, "fast": False}
    if name in ("fixed-pool", "fictitious-play"):
        options |= {"pool_size": 6, "pool_epochs": 1, "pool_images": 32}
    learn(make(hardened, train, **options), *train)
    attack = partial(
        universal_attack, data=fit, threat=threat.sized(radius), budget=2000, fast=False
    )
    before, after = (evaluate(model, test, attack(model)).error_rate for model in (plain, hardened))
    # The square alone misleads on a tenth of the images, and one class for all on three quarters.
    assert before > 0.55 and after < 0.3
