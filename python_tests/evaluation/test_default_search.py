"""What the default search promises besides its radius."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from sat_ext import L2, evaluate, universal_attack, universal_robustness
from sat_ext.attacks import notes, portfolio

from ..toys import fashion, halfspace


def error_in_files(model, perturbation, x, y):
    """After each perturbed image has been through a PNG file."""

    def saved(image):
        file = io.BytesIO()
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(file, "png")
        return torch.from_numpy(np.array(Image.open(file)))[None] / 255

    images = torch.stack([saved(image) for image in perturbation(x)])
    return (model(images).argmax(1) != y).float().mean().item()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_reported_rate_holds_in_eight_bit_files(norm):
    model, fit, (x, y) = fashion()
    result = universal_robustness(model, fit, (x, y), norm=norm, budget=2000)
    uap = result.perturbation
    assert error_in_files(model, uap, x, y) == pytest.approx(result.scores.error_rate, abs=0.003)
    assert torch.equal(uap((x * 255).round().byte()), (uap(x) * 255).round().byte())
    assert result.scores.error_rate >= 0.75 and result.eps <= uap.eps <= result.eps * 1.1


def test_a_perturbation_that_bytes_cannot_hold_says_so():
    model, fit, (x, y) = fashion()
    uap = universal_attack(model, fit, 20 / 255, budget=300)
    expected = evaluate(model, (x, y), uap).error_rate
    assert error_in_files(model, uap, x, y) == pytest.approx(expected, abs=0.003)
    assert notes.NOT_FOR_BYTES not in uap.notes
    for threat in (uap.threat.sized(2.5 / 255), L2(0.01)):
        faint = universal_attack(model, fit, threat=threat, budget=100)
        assert notes.NOT_FOR_BYTES in faint.notes and threat.norm(faint.delta) > 0.95 * threat.eps


@pytest.mark.parametrize("method", ["portfolio", "spgd", "sga", "deepfool"])
def test_a_small_budget_is_not_called_reliable(method):
    model, fit, _ = fashion()
    uap = universal_attack(model, fit, 16 / 255, method=method, budget=200)
    assert not uap.reliable and notes.CUT_SHORT in uap.notes


def test_it_goes_on_while_it_improves_and_says_when_the_ceiling_stopped_it(monkeypatch):
    model, fit, test, _ = halfspace()
    stalled = universal_robustness(model, fit, test)
    monkeypatch.setattr(portfolio, "_STALL", -1)  # Now no stretch counts as a stall.
    stopped = universal_robustness(model, fit, test)
    assert stalled.reliable and notes.CUT_SHORT in stopped.notes and not stopped.reliable
    assert 2 * stalled.perturbation.evaluations < stopped.perturbation.evaluations < 140_000


def test_each_point_of_the_curve_is_as_strong_as_can_be(device):
    model, fit, test, distances = halfspace()
    curve = universal_robustness(model.to(device), fit, test, budget=2000).curve
    best = [(distances <= trial.eps).float().mean().item() for trial in curve]
    assert [trial.scores.error_rate for trial in curve] == pytest.approx(best, abs=0.01)
    assert len(curve) >= 4 and best[0] < 0.1 and best[-1] > 0.9


def test_the_interval_is_that_of_the_quantile_and_widens_with_few_images():
    model, fit, (x, y), distances = halfspace()
    many, few = (universal_robustness(model, fit, (x[:n], y[:n])) for n in (400, 25))
    # The ranks within which the 75% quantile of 400 draws lies, 19 times in 20.
    assert many.interval == pytest.approx(distances.sort().values[[282, 316]].tolist(), rel=0.04)
    assert many.interval[0] < many.eps < many.interval[1] and many.reliable
    assert few.interval[1] - few.interval[0] > 2 * (many.interval[1] - many.interval[0])
    assert not few.reliable and notes.FEW_TEST_IMAGES in few.notes


def test_too_few_fitting_images_are_noticed():
    model, (x, y), test = fashion()
    result = universal_robustness(model, (x[:4], y[:4]), test, budget=1500)
    assert notes.FEW_FITTING_IMAGES in result.notes
