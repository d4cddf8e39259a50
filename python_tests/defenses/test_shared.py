import copy

import pytest
import torch
from torch.nn import functional as F

from sat_ext import SharedAdversarialLoss

from ..toys import batch, convnet

EPS = 8 / 255


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("sigma", [0.0, 0.7, 1.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_value_and_gradient_are_the_mixture(device, dense, sigma, weighted):
    model, (x, y) = convnet(dense=dense).to(device).double(), batch(dense=dense, device=device)
    x, y[0] = x.double(), 255
    weight = torch.rand(5, dtype=torch.float64, device=device) if weighted else None
    criterion = SharedAdversarialLoss(model, EPS, 4, sigma, weight=weight, random_start=False)
    found = criterion(x, y)
    clean, attacked = (
        F.cross_entropy(model(images), y, weight, ignore_index=255, label_smoothing=0.1)
        for images in (x, criterion.adversary(x, y))
    )
    expected = (1 - sigma) * clean + sigma * attacked
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, model.parameters()) for loss in (found, expected))
    )


@pytest.mark.parametrize(("sigma", "images"), [(0.0, 6), (0.5, 12), (1.0, 6)])
def test_one_training_pass_counts_one_batch(sigma, images):
    model, sizes = convnet().train(), []
    model.register_forward_pre_hook(lambda m, xs: sizes.append(len(xs[0])) if m.training else None)
    SharedAdversarialLoss(model, EPS, 2, sigma)(*batch()).backward()
    assert sizes == [images] and model[1].num_batches_tracked == 1 and model.training


def test_a_batch_that_is_all_void_has_no_loss(device):
    model, (x, y) = convnet(dense=True).to(device), batch(dense=True, device=device)
    loss = SharedAdversarialLoss(model, EPS, 2)(x, y.fill_(255))
    loss.backward()
    assert loss == 0 and all(p.grad.eq(0).all() for p in model.parameters())


@pytest.mark.parametrize("sigma", [0.0, 0.7])
def test_a_label_past_the_classes_is_refused(device, sigma):
    model, (x, y) = convnet(classes=19).to(device), batch(device=device)
    with pytest.raises(ValueError, match="19"):
        SharedAdversarialLoss(model, EPS, 2, sigma)(x, y.fill_(19))


def test_every_weight_gets_its_gradient_under_autocast(device):
    model, (x, y) = convnet().to(device), batch(device=device)
    twin = copy.deepcopy(model)
    criterion = SharedAdversarialLoss(model, EPS, 2, 1.0, random_start=False)
    x_adv = SharedAdversarialLoss(twin, EPS, 2, random_start=False).adversary(x, y)
    with torch.autocast(device.type, torch.bfloat16):
        found, expected = criterion(x, y), F.cross_entropy(twin(x_adv), y, label_smoothing=0.1)
    (found + expected).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0.05, atol=2e-3)
