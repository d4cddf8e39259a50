"""The defenses under a loss of the user's own."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sat_ext import L2, TradesLoss, WarmAdversarialLoss, tasks

from ..toys import Then, batch


class Regression(tasks.Task):
    def loss(self, output, target):
        return (output["z"] - target["z"]).square().sum(1)

    def success(self, output, target):
        return self.loss(output, target) > 1


def encoder(device="cpu"):
    """It stretches one direction by 4 and no other by more than 1."""
    linear = nn.Linear(192, 3, bias=False)
    nn.init.orthogonal_(linear.weight).data.mul_(torch.tensor([[4.0], [1.0], [0.5]]))
    return Then(nn.Sequential(nn.Flatten(), linear), lambda z: {"z": z}).to(device)


@pytest.fixture(params=["shared", "adversarial", "warm", "trades", "free", "alternating"])
def name(request):
    return request.param


@pytest.mark.parametrize("name", ["fixed-pool", "fictitious-play"])
def test_the_pools_need_classes(make):
    with pytest.raises(TypeError, match="this task does not have"):
        make(encoder(), batch(), task=Regression())


def test_the_loss_is_the_tasks(name, make, watch, device):
    model, x = encoder(device), batch(8, device=device)[0]
    y = {"z": torch.randn(8, 3, device=device)}
    criterion = make(
        model, None, task=Regression(), **{"beta" if name == "trades" else "sigma": 0.5}
    )
    seen, loss = watch(model), Regression().loss
    for _ in range(3):
        (found := criterion(x, y)).backward()
    attacked, clean = model(seen[-1][-8:]), model(x)
    if name == "trades":
        expected = loss(clean, y) + 0.5 * loss(attacked, clean)
    elif name == "warm":
        expected = loss(attacked, y)
    else:
        expected = (loss(clean, y) + loss(attacked, y)) / 2
    torch.testing.assert_close(found, expected.mean())
    assert found > loss(clean, y).mean()


def test_without_labels_the_most_stretched_direction_is_found(make, watch, device):
    """A distance from the clean output has no gradient where a perturbation is zero."""
    model, x = encoder(device), 0.4 + 0.2 * batch(8, device=device)[0]
    criterion = make(model, None, task=Regression(), threat=L2(0.2), fast=False)
    seen = watch(model)
    if isinstance(criterion, WarmAdversarialLoss):
        criterion.pool_size, criterion.steps = 1, 4
    for _ in range(12):
        criterion(x).backward()
    change = seen[-1][-8:][:4] - x[:4]
    assert (model(change)["z"].norm(dim=1) / change.flatten(1).norm(dim=1)).mean() > 2


def test_warm_climbs_a_classifiers_own_loss_at_the_labels(watch):
    class Hinge(tasks.Classification):
        def loss(self, output, target):
            return -output.gather(1, target[:, None])[:, 0]

    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    x, y = torch.full((8, 3, 8, 8), 0.5), torch.ones(8).long()
    criterion = WarmAdversarialLoss(model, 0.1, 4, 1.0, steps=4, task=Hinge(), fast=False)
    seen = watch(model)
    criterion(x, y).backward()
    assert torch.equal((seen[0] - x).sign().flatten(1), -model[1].weight[y].sign())


def test_trades_refuses_an_output_that_cannot_stand_in_for_the_labels():
    class Own(Regression):
        def loss(self, output, target):
            return F.cross_entropy(output["z"], target, reduction="none")

    class Predicting(Own):
        def predict(self, output):
            return output["z"].argmax(1)

    model, x, y = encoder(), batch(8)[0], torch.ones(8).long()
    with pytest.raises(ValueError, match=r"\[\[8, 3\]\] are not the labels' \[\[8\]\].*predict"):
        TradesLoss(model, 0.05, task=Own())(x, y)
    found = TradesLoss(model, 0.0, beta=2, task=Predicting())(x, y)
    z = model(x)["z"]
    expected = F.cross_entropy(z, y) + 2 * F.cross_entropy(z, z.argmax(1))
    torch.testing.assert_close(found, expected)
