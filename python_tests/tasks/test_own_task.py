"""A user's task of two methods, on a linear encoder whose best perturbations are known."""

import pytest
import torch
from torch import nn

from sat_ext import (
    L2,
    HeapAdversary,
    evaluate,
    pgd_accuracy,
    tasks,
    universal_attack,
    universal_robustness,
)

from ..toys import Then, batch, convnet


class Drift(tasks.Task):
    """Move the output by more than 1 from the clean one."""

    def loss(self, output, target):
        return (self.vector(output) - self.vector(target)).square().sum(1)

    def success(self, output, target):
        return self.loss(output, target) > 1

    def vector(self, output):
        return output["features"] if isinstance(output, dict) else output


@pytest.fixture(params=["tensor", "dict"])
def encoder(request, device):
    """Its largest singular value is 4, so an l2 change of 0.25 is the least that moves it by 1."""
    linear = nn.Linear(16, 3, bias=False)
    nn.init.orthogonal_(linear.weight).data.mul_(torch.tensor([[4.0], [1.0], [0.5]]))
    model = nn.Sequential(nn.Flatten(), linear).to(device)
    if request.param == "dict":
        return Then(model, lambda z: {"features": z, "attention": None, "sum": z.sum(1)})
    return model


def images(device="cpu"):
    return 0.4 + 0.2 * torch.rand(40, 1, 4, 4, device=device)


@pytest.mark.parametrize("method", ["portfolio", "spgd", "sga"])
def test_it_is_attacked_and_scored(encoder, device, method):
    for eps, rate in ((0.24, 0), (0.26, 1)):
        options = {"threat": L2(eps), "task": Drift(), "method": method, "budget": 2000}
        uap = universal_attack(encoder, images(device), **options)
        scores = evaluate(encoder, images(device), uap, task=Drift())
        assert (scores.success_rate, scores.fooling_rate) == (rate, rate)
    assert scores.accuracy is None and scores.images == 40 and 0.9 < scores.interval[0] < 1


def test_its_radius_is_found(encoder, device):
    fit, test = images(device), images(device)
    result = universal_robustness(encoder, fit, test, norm="l2", task=Drift())
    assert 0.25 <= result.eps <= 0.26 and result.reliable


def test_each_image_is_attacked(encoder, device):
    adversary = HeapAdversary(encoder, threat=L2(0.27), steps=20, task=Drift(), step_size=0.27)
    assert evaluate(encoder, images(device), adversary).success_rate == 1
    assert pgd_accuracy(encoder, images(device), threat=L2(0.27), task=Drift()) == 0
    assert pgd_accuracy(encoder, images(device), threat=L2(0.24), task=Drift()) == 1


def test_labels_and_a_target_reach_it_as_they_are(device):
    class Exceed(tasks.Task):
        def loss(self, output, target):
            return output.mean(1) - target

        def success(self, output, target):
            return output.mean(1) > target

    x, flat = torch.zeros(10, 1, 2, 2, device=device), nn.Flatten()
    uap = universal_attack(flat, x + 0.1, 0.3, task=Exceed(), target=0.35, budget=100)
    assert evaluate(flat, x, uap, task=Exceed()).target_rate == 0
    assert evaluate(flat, x + 0.2, uap, task=Exceed()).target_rate == 1
    adversary = HeapAdversary(flat, 0.35, task=Exceed())
    assert evaluate(flat, (x, torch.arange(10) / 10), adversary).success_rate == 0.4


def test_its_python_runs_at_every_call(device):
    class Signed(Drift):
        sign = 1

        def loss(self, output, target):
            return self.sign * output.sum(1)

    task, x = Signed(), images(device)
    adversary = HeapAdversary(nn.Flatten(), 0.1, task=task)
    for task.sign in (1, 1, 1, -1):
        torch.testing.assert_close(adversary(x), x + 0.1 * task.sign)


def test_a_classifiers_own_loss_replaces_the_fused_one():
    class Helpful(tasks.Classification):
        def loss(self, output, target):
            return -super().loss(output, target)

    model, (x, y) = convnet(), batch()
    helped = HeapAdversary(model, 0.1, task=Helpful())(x, y)
    assert nn.functional.cross_entropy(model(helped), y) < nn.functional.cross_entropy(model(x), y)


def test_mistakes_are_named():
    class Averaged(Drift):
        def loss(self, output, target):
            return super().loss(output, target).mean()

    with pytest.raises(ValueError, match=r"loss must return one value an image, \[N\], not \[\]"):
        universal_attack(nn.Flatten(), images(), 0.1, task=Averaged())
    with pytest.raises(TypeError, match="an instance of"):
        evaluate(nn.Flatten(), images(), task=Drift)
    with pytest.raises(ValueError, match="classification only"):
        universal_attack(nn.Flatten(), images(), 0.1, task=Drift(), method="deepfool")


@pytest.mark.parametrize("form", ["dict", "tuple", "dataset", "loader"])
def test_an_image_may_have_several_labels(device, form):
    class Exceed(tasks.Task):
        def loss(self, output, target):
            low, rise = target.values() if isinstance(target, dict) else target
            return output.mean(1) - low - rise

        def success(self, output, target):
            return self.loss(output, target) > 0

    def data():
        x = images()
        y = {"low": x.mean((1, 2, 3)), "rise": torch.arange(40) / 100 + 0.005}
        examples = [(x[i], {key: part[i] for key, part in y.items()}) for i in range(40)]
        loader = torch.utils.data.DataLoader(examples, 7)
        forms = {"dict": (x, y), "tuple": (x, tuple(y.values())), "loader": loader}
        return forms.get(form, torch.utils.data.Subset(examples, range(40)))

    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(16, eps=1e-12)).to(device)
    uap = universal_attack(model, data(), 0.1, task=Exceed(), budget=500)
    assert evaluate(model, data(), uap, task=Exceed()).success_rate == 0.25


def test_a_success_that_is_no_count_is_refused():
    class Unbounded(Drift):
        def success(self, output, target):
            return self.loss(output, target) + 2

    with pytest.raises(ValueError, match="between 0 and its count"):
        evaluate(nn.Flatten(), images(), task=Unbounded())
