import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from sat_ext import evaluate, universal_robustness
from sat_ext.attacks.spgd import Spgd
from sat_ext.evaluation import robustness, search

from ..toys import Then, batch, convnet, fashion, halfspace


def run(search_, succeeds, *arguments):
    tried = {}

    def attempt(radii):
        assert not tried.keys() & set(radii)
        tried.update({radius: succeeds(radius, len(tried)) for radius in radii})
        return [tried[radius] for radius in radii]

    search_(attempt, 1.0, *arguments)
    return min((radius for radius, won in tried.items() if won), default=None), tried


@given(st.floats(1e-4, 1.0), st.sampled_from([1, 2]))
def test_ten_halvings_end_on_the_papers_grid(threshold, depth):
    found, tried = run(search.bisect, lambda radius, _: radius >= threshold, depth)
    assert found == -(-threshold * 1024 // 1) / 1024
    assert len(tried) - (found == 1) == (10 if depth == 1 else 15)


@given(st.floats(0.002, 0.9), st.floats(0.2, 5), st.sampled_from([0.5, 3, 1e4]))
def test_the_scale_is_found_from_any_guess_however_steep_the_rate(threshold, guess, steepness):
    rates = {}

    def rate_at(radius):
        rates[radius] = min(max(0.75 + steepness * math.log(radius / threshold), 0.1), 1)
        return rates[radius]

    search.crossing(rate_at, 0.75, min(threshold * guess, 1), 1.0)
    assert threshold <= min(r for r, rate in rates.items() if rate >= 0.75) <= threshold * 1.02


@pytest.mark.parametrize("method", ["portfolio", Spgd(steps=40, budget=400)])
def test_finds_the_exact_radius_of_a_linear_model(device, method):
    model, fit, test, distances = halfspace()
    result = universal_robustness(model.to(device), fit, test, method=method)
    exact = distances.sort().values[299].item()
    assert exact <= result.eps <= exact * 1.02 and result.reliable and not result.notes
    assert result.scores == evaluate(model, test, result.perturbation)
    assert result.perturbation.delta.abs().max() <= result.eps + 1e-8
    assert result.noise.error_rate < 0.5 and result.clean.error_rate == 0
    radii = [trial.eps for trial in result.curve]
    assert radii == sorted(set(radii)) and result.eps in radii


def test_three_radii_at_once_find_the_same(monkeypatch):
    model, fit, test, distances = halfspace()
    monkeypatch.setattr(robustness, "_depth", lambda *_: 2)
    result = universal_robustness(model, fit, test, method=Spgd(steps=40))
    assert len(result.curve) == 15
    assert result.eps == pytest.approx(distances.sort().values[299].item(), abs=1 / 1024)


@pytest.mark.parametrize("after", [lambda z: z * 1e4, lambda z: (z * 30).softmax(1)])
def test_the_scale_of_the_logits_is_no_defense(after):
    model, fit, test, distances = halfspace()
    result = universal_robustness(Then(model, after), fit, test)
    exact = distances.sort().values[299].item()
    assert exact <= result.eps <= exact * 1.03 and result.reliable


def test_cross_entropy_is_misled_by_large_logits_and_says_so():
    model, fit, test, _ = halfspace()
    result = universal_robustness(Then(model, lambda z: z * 1e4), fit, test, method=Spgd(steps=5))
    assert not result.reliable


def test_without_gradients_it_is_unreliable_and_no_weaker_than_noise():
    model, fit, test = fashion()
    rounding = Then(model, before=lambda x: (x * 255).round() / 255)
    result = universal_robustness(rounding, fit, test, rate=0.5, method="sga", budget=40)
    assert not result.reliable and "no gradient" in result.notes[0]
    assert result.eps < 1 and result.scores.error_rate >= 0.5


def test_noise_is_searched_where_the_attack_never_moves():
    # Any change of more than 0.7 fools it, and none has a gradient.
    model = Then(torch.nn.Flatten(), lambda z: torch.stack([z[:, 0] * 0, z.amax(1) - 0.8], 1))
    model = Then(model, before=lambda x: x.detach() + 0 * x)
    fit, test = ((0.1 * torch.rand(10, 1, 4, 4), torch.zeros(10, dtype=torch.long)) for _ in "ab")
    result = universal_robustness(model, fit, test, method="sga", budget=40, fast=False)
    assert 0.7 < result.eps <= 0.8 and not result.reliable and result.noise == result.scores


def test_unlabelled_test_data_is_noted():
    model, fit, (x, _), _ = halfspace(20)
    result = universal_robustness(model, fit, x, budget=50)
    assert "changed prediction" in result.notes[-1] and result.scores.fooling_rate >= 0.75


def test_a_rate_that_is_out_of_reach_has_no_radius():
    model = Then(convnet(), lambda z: z + torch.tensor([1e3, 0, 0, 0, 0]))
    fit, test = ((x, y * 0) for x, y in (batch(20), batch(20)))
    result = universal_robustness(model, fit, test, budget=50)
    assert result.eps is None and "not reached" in " ".join(result.notes)


def test_a_rate_that_is_already_met_says_so():
    result = universal_robustness(*fashion(), rate=0.05)
    assert result.eps == 0 and "no perturbation" in result.notes[0] and not result.curve


def test_dense_labels_default_to_95_percent():
    model = torch.nn.Identity()
    x, y = 0.02 * torch.rand(40, 2, 4, 4), torch.zeros(40, 4, 4, dtype=torch.long)
    x += torch.tensor([0.6, 0.4]).view(2, 1, 1)
    result = universal_robustness(model, (x[:20], y[:20]), (x[20:], y[20:]), budget=200)
    exact = ((x[20:, 0] - x[20:, 1]) / 2).flatten().sort().values[303].item()
    assert result.rate == 0.95 and exact <= result.eps <= exact * 1.03


def test_scoring_on_the_fitting_images_is_refused():
    model, (x, y), _, _ = halfspace()
    with pytest.raises(ValueError, match="100 of 100 test images"):
        universal_robustness(model, (x, y), TensorDataset(x[:100].clone(), y[:100]))
