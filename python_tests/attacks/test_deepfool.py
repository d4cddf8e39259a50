import pytest
import torch
from torch import nn

from sat_ext import universal_attack
from sat_ext.attacks.deepfool import DeepFool
from sat_ext.attacks.method import Hints
from sat_ext.attacks.problem import Problem
from sat_ext.tasks import Classification
from sat_ext.threats import Linf


@pytest.fixture
def linear():
    """An affine classifier, for which DeepFool's answer is known, and images for it."""
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(48, 5)), 0.4 + 0.2 * torch.rand(200, 3, 4, 4)
    model[1].bias.data -= model(x).mean(0).detach()
    return model, x


def fit(model, x, eps, mask=None, **settings):
    problem = Problem(model, x, Linf(eps, mask), Classification(), fast=False)
    return DeepFool(**settings).fit(problem, problem.ball, Hints()), problem


def fooled(model, x, delta):
    return (model((x + delta).clamp(0, 1)).argmax(1) != model(x).argmax(1)).float().mean()


@torch.no_grad()
def shortest_step(model, image, free=1.0):
    logits, weight = model(image[None])[0], model[1].weight
    own, steps = logits.argmax(), []
    for rival in set(range(5)) - {int(own)}:
        normal = (weight[rival] - weight[own]).view(3, 4, 4) * free
        steps.append((logits[own] - logits[rival]) / normal.square().sum() * normal)
    return 1.02 * min(steps, key=torch.norm)


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("masked", [False, True])
def test_a_batch_adds_the_projections_onto_its_nearest_boundaries(linear, count, masked):
    model, x = linear[0], linear[1][:count]
    mask = torch.ones(4, 4).tril() if masked else torch.ones(4, 4)
    expected = sum(shortest_step(model, image, mask) for image in x)
    eps = 0.8 * float(expected.abs().max())
    problem = Problem(model, x, Linf(eps, mask), Classification(), fast=False)
    problem.batches.draw = lambda _: (x, model(x).argmax(1))
    delta = DeepFool(passes=1).fit(problem, problem.ball, Hints())
    torch.testing.assert_close(delta[0], expected.clamp(-eps, eps), atol=1e-6, rtol=1e-3)
    assert problem.gradients == 4 * count


def test_it_stops_at_the_rate_or_the_budget(linear):
    model, x = linear
    delta, reached = fit(model, x, 0.05, rate=0.5, passes=20)
    assert fooled(model, x, delta) >= 0.5
    assert reached.gradients < fit(model, x, 0.05, rate=1.0, passes=20)[1].gradients / 10
    problem = Problem(model, x, Linf(0.05), Classification(), fast=False)
    delta = DeepFool(rate=0.1, passes=20).fit(problem, problem.ball, Hints(goal=0.5))
    assert fooled(model, x, delta) >= 0.6
    assert 100 <= fit(model, x, 0.01, budget=100)[1].gradients < 200


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
def test_through_universal_attack_it_beats_noise_on_other_images(device, ending):
    """One random network and one pattern of noise are a matter of luck, so it takes a mean."""
    leads, eps = [], 0.1
    for _ in range(4):
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 12))
        x = torch.rand(800, 3, 8, 8)
        model[3].bias.data -= model(x).mean(0).detach()
        model, x = model.append(ending).to(device), x.to(device)
        delta = universal_attack(model, x[:200], eps, method="deepfool").delta.to(device)
        noise = eps * torch.randn_like(x[200:]).sign()
        assert delta.abs().max() <= eps
        leads.append(fooled(model, x[200:], delta) - fooled(model, x[200:], noise))
    assert sum(leads) / 4 > 0.2


def test_a_model_without_a_gradient_is_not_moved(linear):
    model, x = linear
    model[1].weight.data.zero_()
    assert not fit(model, x[:20], 0.1, passes=1)[0].any()


def test_what_it_cannot_do_is_refused(linear):
    model, x = linear
    with pytest.raises(ValueError, match="no target"):
        universal_attack(model, x, 0.1, method="deepfool", target=1)
    with pytest.raises(ValueError, match="classification only"):
        universal_attack(nn.Conv2d(3, 2, 1), x, 0.1, method="deepfool")
    with pytest.raises(ValueError, match="candidates must be"):
        DeepFool(candidates=1)
