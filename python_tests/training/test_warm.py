"""The warm defense, on a linear model, whose steps can be worked out by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sat_ext.training.defenses import Warm
from sat_ext.training.settings import Settings

EPS = 0.1


def warm(model, data, device="cpu", **options):
    settings = Settings("warm", eps=EPS, batch_size=16, fast=False, **options)
    settings = settings.resolved(dense=data.dense, trained=True, shift=0, flip=False)
    return Warm(model, data, settings, torch.device(device))


def test_each_heap_takes_a_step_from_its_pool_row_towards_that_rows_class(data, device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)).to(device).double()
    defense = warm(model, data, device, sharedness=4, sigma=0.5, pool_size=3)
    defense.state = {name: tensor.double() for name, tensor in defense.state.items()}
    pool = defense.state["pool"]
    x, y = 0.3 + 0.4 * torch.rand(16, 3, 8, 8).to(pool), torch.zeros(16).long().to(device)
    scales = []
    for _ in range(30):
        before, momentum = pool.clone(), defense.state["momentum"].clone()
        mixed = defense.perturb(x, y)
        assert torch.equal(mixed[8:], x[8:])
        assert (defense.state["momentum"] != momentum).flatten(1).any(1).sum() == 2
        for images, perturbed in zip(x[:8].split(4), mixed[:8].split(4), strict=True):
            delta = (perturbed - images)[0]
            row = int(F.cosine_similarity(pool.flatten(1), delta.flatten()[None]).argmax())
            scales.append(scale := float(delta.norm() / pool[row].norm()))
            torch.testing.assert_close(perturbed, images + pool[row] * scale)
            start = (images + before[row] * scale).requires_grad_()
            F.cross_entropy(model(start), y[:4] + row, reduction="sum").backward()
            direction = 0.7 * momentum[row] - start.grad.sum(0)
            torch.testing.assert_close(defense.state["momentum"][row], direction, rtol=0, atol=1e-6)
            expected = before[row] + EPS / 2 * direction.sign()
            torch.testing.assert_close(pool[row], expected.clamp(-EPS, EPS))
    assert pool.flatten(1).any(1).all()
    assert 0.35 <= min(scales) < 0.5 and 0.85 < max(scales) <= 1 + 1e-6


def test_the_model_sees_each_image_once_or_with_sigma_0_clean(data, make_model):
    assert [warm(make_model(), data, sigma=sigma).sigma for sigma in (0, 0.25)] == [0, 1]


def test_a_pool_that_cannot_serve_a_batch_is_refused(data, make_model):
    with pytest.raises(ValueError, match="pool_size 3 is too small for 6 heaps"):
        warm(make_model(), data, sharedness=1, pool_size=3)
