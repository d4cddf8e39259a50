"""The warm defense, on a linear model, whose steps can be worked out by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sat_ext import WarmAdversarialLoss

from ..toys import batch, convnet

EPS = 0.1


def test_each_heap_takes_a_step_from_its_pool_row_towards_that_rows_class(device, watch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)).to(device).double()
    criterion, seen = WarmAdversarialLoss(model, EPS, 4, 0.5, pool_size=3), watch(model)
    x, y = (
        0.3 + 0.4 * torch.rand(16, 3, 8, 8).double().to(device),
        torch.zeros(16).long().to(device),
    )
    pool = momentum = torch.zeros_like(x[:3])
    scales = []
    for _ in range(30):
        before, earlier = pool.clone(), momentum.clone()
        criterion(x, y).backward()
        mixed, pool, momentum = seen[-1], criterion.pool, criterion.momentum
        assert torch.equal(mixed[8:], x[8:])
        assert (momentum != earlier).flatten(1).any(1).sum() == 2
        for images, perturbed in zip(x[:8].split(4), mixed[:8].split(4), strict=True):
            delta = (perturbed - images)[0]
            row = int(F.cosine_similarity(pool.flatten(1), delta.flatten()[None]).argmax())
            scales.append(scale := float(delta.norm() / pool[row].norm()))
            torch.testing.assert_close(perturbed, images + pool[row] * scale)
            start = (images + before[row] * scale).requires_grad_()
            F.cross_entropy(model(start), y[:4] + row, reduction="sum").backward()
            direction = 0.7 * earlier[row] - start.grad.sum(0)
            torch.testing.assert_close(momentum[row], direction, rtol=0, atol=1e-6)
            expected = before[row] + EPS / 2 * direction.sign()
            torch.testing.assert_close(pool[row], expected.clamp(-EPS, EPS))
    assert pool.flatten(1).any(1).all()
    assert 0.35 <= min(scales) < 0.5 and 0.85 < max(scales) <= 1 + 1e-6


@pytest.mark.parametrize(("sigma", "heaps"), [({}, 3), ({"sigma": 0}, 0), ({"sigma": 1}, 8)])
def test_the_model_sees_each_image_once_and_a_share_of_them_perturbed(watch, sigma, heaps):
    model, (x, y) = convnet(), batch(32)
    criterion, seen = WarmAdversarialLoss(model, eps=44 / 255, **sigma), watch(model)
    criterion(x, y).backward()
    assert (seen[0] != x).flatten(1).any(1).sum() == 4 * heaps
    assert criterion.sigma == heaps / 8 and len(criterion.pool) == (10 if heaps else 0)


def test_a_pool_that_cannot_serve_a_batch_is_refused():
    with pytest.raises(ValueError, match="pool_size 3 is too small for 6 heaps"):
        WarmAdversarialLoss(convnet(), EPS, 1, pool_size=3)(*batch(16))
