"""The perturbations of TRADES and of universal adversarial training, against plain PyTorch."""

import pytest
import torch
from torch.nn import functional as F

from sat_ext import L2, AlternatingUniversalLoss, FreeUniversalLoss, Linf, TradesLoss

from ..toys import Then, batch, convnet

THREATS = [Linf(0.05), L2(0.4)]


def stepped(threat, delta, grad, size):
    if isinstance(threat, Linf):
        return (delta + size * grad.sign()).clamp(-threat.eps, threat.eps)
    unit = F.normalize(grad.flatten(1), eps=1e-30).view_as(grad)
    moved = delta + size * unit
    return moved * (threat.eps / moved.flatten(1).norm(dim=1)).clamp(max=1).view(-1, 1, 1, 1)


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("sharedness", [1, 3])
def test_trades_climbs_the_divergence(device, threat, sharedness):
    model, (x, y) = convnet().to(device).double(), batch(device=device)
    x, seen = x.double(), []
    model.register_forward_pre_hook(lambda _, xs: seen.append(xs[0].detach().clone()))
    x = 0.45 + 0.1 * x  # Nothing is clipped, so the adversary's first images show its start.
    TradesLoss(model, threat=threat, sharedness=sharedness, steps=3)(x, y)
    delta, found = (seen[1] - x)[::sharedness], seen[-1][len(x) :]
    for _ in range(3):
        perturbed = x + delta.requires_grad_().repeat_interleave(sharedness, 0)
        divergence = F.kl_div(model(perturbed).log_softmax(1), model(x).softmax(1), reduction="sum")
        (grad,) = torch.autograd.grad(divergence, delta)
        delta = stepped(threat, delta.detach(), grad, 2 * threat.eps / 3)
    torch.testing.assert_close(found, x + delta.repeat_interleave(sharedness, 0))


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("kind", [FreeUniversalLoss, AlternatingUniversalLoss])
def test_one_perturbation_moves_by_eps_on_each_batch(device, kind, threat):
    model = convnet().to(device).double()
    criterion = kind(model, threat=threat, label_smoothing=0)
    delta = torch.zeros(1, 3, 8, 8, dtype=torch.float64, device=device)
    for _ in range(4):
        x, y = batch(device=device)
        found = criterion(x.double(), y)
        found.backward()
        perturbed = (x + delta).clamp(0, 1).requires_grad_()
        expected = F.cross_entropy(model(perturbed), y)
        (grad,) = torch.autograd.grad(expected, perturbed)
        delta = stepped(threat, delta, grad.sum(0, keepdim=True), threat.eps)
        if kind is AlternatingUniversalLoss:
            expected = F.cross_entropy(model((x + delta).clamp(0, 1)), y)
        torch.testing.assert_close((found, criterion.delta), (expected, delta))


def test_free_training_says_when_its_perturbation_cannot_move():
    criterion = FreeUniversalLoss(Then(convnet(), before=torch.detach), 0.05)
    criterion(*batch()).backward()
    with pytest.raises(ValueError, match="did not reach the images"):
        criterion(*batch())
