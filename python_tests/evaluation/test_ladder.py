import pytest
import torch

from sat_ext import Perturbation, evaluate, pgd_accuracy, risk_ladder, universal_attack
from sat_ext.accelerator import Network

from ..toys import Then, fashion, halfspace


def test_the_risk_falls_with_the_sharedness():
    model, fit, (x, y) = fashion()
    test, uap = (x[::4], y[::4]), universal_attack(model, fit, 16 / 255, budget=600)
    ladder = risk_ladder(model, test, uap, batch_size=16)
    assert list(ladder) == [1, 2, 4, 8, 16, None]
    assert list(ladder.values()) == sorted(ladder.values(), reverse=True)
    assert ladder[None] == pytest.approx(evaluate(model, test, uap).error_rate)
    assert ladder[1] > ladder[None] + 0.2  # The gap is 0.5 to 0.7, as the model's seed falls.


def test_a_linear_model_gains_nothing_from_smaller_heaps(device):
    model, _, test, distances = halfspace(100)
    ladder = risk_ladder(
        model.to(device), test, Perturbation(torch.zeros(1, 4, 4), 0.1), batch_size=8
    )
    assert ladder.pop(None) == 0
    assert list(ladder.values()) == pytest.approx([(distances < 0.1).float().mean().item()] * 4)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_pgd_accuracy_of_a_linear_model(device, scale):
    model, _, test, distances = halfspace(100)
    found = pgd_accuracy(Then(model, lambda z: z * scale).to(device), test, 0.1)
    assert found == pytest.approx((distances > 0.1).float().mean().item())


def test_the_ladder_keeps_to_the_perturbations_mask():
    model, fit, test, distances = halfspace(100)
    mask, weight = torch.ones(4, 4).tril(), model[1].weight[1].abs().view(4, 4)
    uap = universal_attack(model, fit, 0.16, mask=mask, budget=50)
    expected = (distances < 0.16 * (weight * mask).sum() / weight.sum()).float().mean().item()
    assert expected < 0.9
    assert risk_ladder(model, test, uap, batch_size=1)[1] == pytest.approx(expected)


def test_without_labels_the_reference_is_the_models_own_prediction(monkeypatch):
    model, (x, _), _, _ = halfspace(10)
    monkeypatch.setattr(Network, "output", lambda _, x: -model(x))
    assert pgd_accuracy(model, x, 0.0) == 1


@pytest.mark.parametrize(("label", "steps", "words"), [(255, 1, "void"), (0, 0, "steps")])
def test_no_accuracy_is_made_up(label, steps, words):
    model, (x, y), _, _ = halfspace(10)
    with pytest.raises(ValueError, match=words):
        pgd_accuracy(model, (x, y + label), 0.1, steps=steps)
