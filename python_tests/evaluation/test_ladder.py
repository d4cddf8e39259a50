import pytest
import torch

from sat_ext import Perturbation, evaluate, pgd_accuracy, risk_ladder, universal_attack

from ..toys import Then, fashion, halfspace


def test_the_risk_falls_with_the_sharedness():
    model, fit, (x, y) = fashion()
    test, uap = (x[::8], y[::8]), universal_attack(model, fit, 6 / 255, budget=600)
    ladder = risk_ladder(model, test, uap, batch_size=16)
    assert list(ladder) == [1, 2, 4, 8, 16, None]
    assert list(ladder.values()) == sorted(ladder.values(), reverse=True)
    assert ladder[None] == pytest.approx(evaluate(model, test, uap).error_rate)
    assert ladder[1] > ladder[None] + 0.1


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
