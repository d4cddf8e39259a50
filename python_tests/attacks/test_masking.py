"""Models whose gradients mislead. On a half-space the smallest radius is known exactly."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from python_tests.toys import Then, batch, convnet, fashion, halfspace
from sat_ext import evaluate, pgd_accuracy, universal_attack, universal_robustness
from sat_ext.attacks import Hints, Portfolio, Problem, ScoreSearch, notes
from sat_ext.attacks.masking import suited
from sat_ext.tasks import Classification, Task
from sat_ext.threats import L2, Linf

DISGUISES = {
    "rounded": (lambda x: (x * 63).round() / 63, notes.STRAIGHT_THROUGH),
    "detached": (lambda x: x.detach(), notes.SCORES_TOOK_OVER),
    "in numpy": (lambda x: torch.from_numpy(x.cpu().numpy()).to(x.device), notes.SCORES_TOOK_OVER),
    "reversed": (lambda x: 2 * x.detach() - x, notes.MISLEADING),
    "rippled": (lambda x: x + 1e-4 * torch.sin(1e7 * x), notes.MISLEADING),
}


def problem_of(model, data, eps=0.1):
    return Problem(model, data, Linf(eps), Classification())


@pytest.mark.parametrize("name", DISGUISES)
def test_a_disguised_model_gets_the_radius_of_the_plain_one(name, device):
    model, fit, test, distances = halfspace()
    step, note = DISGUISES[name]
    disguised = Then(model, before=step).to(device)
    result = universal_robustness(disguised, fit, test, budget=None if name == "rounded" else 6000)
    assert result.eps == pytest.approx(distances.quantile(0.75).item(), rel=0.15)
    assert note in result.notes and result.reliable == (name == "rounded")


@pytest.mark.parametrize("name", ["rounded", "detached", "reversed"])
def test_a_disguised_model_is_fooled_at_a_given_radius(name):
    model, fit, test, distances = halfspace()
    step, note = DISGUISES[name]
    uap = universal_attack(Then(model, before=step), fit, distances.quantile(0.9), budget=4000)
    assert note in uap.notes and evaluate(model, test, uap).error_rate > 0.7


def test_per_image_pgd_refuses_gradients_that_mislead():
    model, _, test, _ = halfspace()
    with pytest.raises(ValueError, match="no better than chance"):
        pgd_accuracy(Then(model, before=DISGUISES["reversed"][0]), test, 0.1)


def test_a_healthy_model_keeps_its_attack_and_its_seed():
    model, fit, _ = fashion()
    problem, method = problem_of(model, fit), Portfolio()
    state = torch.get_rng_state()
    assert suited(problem, method) == (method, [])
    assert torch.equal(state, torch.get_rng_state()) and problem.gradients == 0


def test_rounding_that_hides_nothing_is_left_alone():
    model, fit, _, _ = halfspace()
    # This is the identity on these images, and straight through it would have no gradient.
    problem = problem_of(Then(model, before=lambda x: x - x.floor()), fit)
    assert suited(problem, Portfolio())[1] == [] and not problem.pgd.straight_through


def shifted(x):
    return x.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))


def test_randomness_is_not_taken_for_a_useless_gradient():
    model, fit, _ = fashion()
    assert suited(problem_of(Then(model, before=shifted), fit), Portfolio())[1] == []


@pytest.mark.filterwarnings("ignore:The model draws")
def test_a_score_is_the_mean_over_draws_that_are_made_once_a_batch(device):
    model, _, test, _ = halfspace(800)
    coin = Then(model, lambda z: z.flip(1) if torch.rand(()) < 0.5 else z).to(device)
    assert evaluate(coin, test).accuracy == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("threat", [Linf, L2])
def test_scores_alone_find_the_best_direction_within_a_mask(threat, device):
    model, (x, y), _, _ = halfspace()
    mask, w = torch.arange(16).view(4, 4) >= 4, model[1].weight[1].detach().view(4, 4)
    best = mask * (w.sign() if threat is Linf else w)
    detached, std = Then(model, before=lambda x: x.detach() * 0.25 + 0.5).to(device), 0.25
    options = {"method": "scores", "budget": 5000, "mask": mask, "mean": 0.5, "std": std}
    uap = universal_attack(detached, ((x - 0.5) / std, y), threat=threat(0.05), **options)
    delta = uap.delta.cpu()[0]
    assert not delta[~mask].any() and uap.threat.norm(delta) == pytest.approx(0.05, rel=0.01)
    assert F.cosine_similarity(delta.flatten(), best.flatten(), 0) > 0.9


def test_scores_alone_reach_a_target_on_a_real_model():
    model, fit, test = fashion()
    uap = universal_attack(model, fit, 0.25, method="scores", target=8, budget=10_000)
    assert evaluate(model, test, uap).success_rate > 0.75 and not uap.reliable


def test_scores_alone_attack_a_segmenter():
    model, (x, _) = convnet(dense=True), batch(64)
    model[-1].bias.data -= model(x).mean((0, 2, 3)).detach()  # So that it predicts every class.
    uap = universal_attack(model, x[:48], 0.1, method="scores", budget=3000)
    rate, noise = (evaluate(model, x[48:], p).success_rate for p in (uap, uap.like_noise(0)))
    assert rate > 1.3 * noise


class Overestimate(Task):
    def loss(self, output, target):
        return output["value"] - target["value"]

    def success(self, output, target):
        return self.loss(output, target) > 0.04


def test_scores_alone_serve_a_task_of_ones_own_on_flat_inputs():
    model = Then(nn.Identity(), lambda x: {"value": x.detach().mean(1)})
    x = 0.25 + torch.rand(100, 12) / 2
    uap = universal_attack(model, x, 0.05, task=Overestimate(), budget=2000)
    assert uap.method == "scores" and uap.delta.mean() > 0.04


@pytest.mark.parametrize(("budget", "cut_short"), [(1000, True), (30_000, False)])
def test_the_budget_counts_a_forward_pass_as_half(budget, cut_short):
    model, fit, _, _ = halfspace()
    passes = []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    problem = Problem(model, fit, Linf(0.1), Classification(), fast=False)
    passes.clear()
    ScoreSearch(budget).fit(problem, problem.ball, Hints())
    assert 0.8 * budget < sum(passes) / 2 == problem.gradients <= budget
    assert problem.cut_short == cut_short
