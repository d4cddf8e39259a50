"""No score comes from fitted images, from luck, or from a model or an attack that did not work."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sat_ext import (
    HeapAdversary,
    Perturbation,
    evaluate,
    pgd_accuracy,
    universal_attack,
    universal_robustness,
)
from sat_ext.data import sources
from sat_ext.models import SmallCNN

from ..toys import Then, fashion, halfspace


def test_fitted_images_are_left_out_of_a_score(device):
    model, fit, test, _ = halfspace(40)
    uap = universal_attack(model.to(device), fit, 0.1, budget=500)
    mixed = [torch.cat(parts) for parts in zip(fit, test, strict=True)]
    with pytest.warns(UserWarning, match="left out 40 images"):
        scores = evaluate(model, mixed, uap)
    assert scores == replace(evaluate(model, test, uap), left_out=40)
    with pytest.raises(ValueError, match="fitted on every one"):
        evaluate(model, fit, uap)
    assert evaluate(model, fit, replace(uap, fitted_on=None)).images == 40


@pytest.mark.parametrize("form", ["one loader", "two loaders", "a copy", "noisy"])
def test_streamed_fitting_data_is_refused_as_test_data(monkeypatch, form):
    monkeypatch.setattr(sources, "_MEMORY", 100)
    model, (x, y), _, _ = halfspace(400)

    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return x[index] + 0.01 * torch.rand(1, 4, 4), y[index]

    data = (Noisy if form == "noisy" else TensorDataset)(x, y)
    fit = DataLoader(data, 2, shuffle=True)
    other = DataLoader(TensorDataset(x.clone(), y) if form == "a copy" else data, 2, shuffle=True)
    with pytest.raises(ValueError, match="also in the fitting data"):
        universal_robustness(model, fit, fit if form == "one loader" else other)


def test_a_few_repeats_in_streamed_data_do_not_count(monkeypatch):
    monkeypatch.setattr(sources, "_MEMORY", 100)
    model, fit, test, _ = halfspace(100)
    fit = TensorDataset(*(torch.cat([a, b[:5]]) for a, b in zip(fit, test, strict=True)))
    result = universal_robustness(model, fit, test, budget=300)
    assert (result.scores.images, result.scores.left_out) == (95, 5)


@pytest.mark.parametrize(
    "shake",
    [
        lambda z: F.dropout(z, 0.5),
        lambda z: z + torch.from_numpy(np.random.randn(*z.shape)).to(z),
        lambda z: z.roll(random.randrange(10**6), 1),
    ],
)
def test_a_models_own_randomness_is_not_fooling(device, shake):
    model, x = Then(nn.Flatten(), shake), torch.rand(300, 1, 30, 30, device=device)
    with pytest.warns(UserWarning, match="dropout is left on"):
        assert evaluate(model, x, Perturbation(torch.zeros(1, 30, 30))).fooling_rate == 0


def test_a_model_at_chance_has_no_radius():
    model, fit, test = fashion()
    for broken in (SmallCNN(width=8), Then(model, lambda z: z.roll(1, 1))):
        with pytest.raises(ValueError, match=r"guessing gives.*--weights.*--mean"):
            universal_robustness(broken, fit, test)
    assert universal_robustness(broken, fit, test, allow_chance=True).eps == 0


def test_a_weak_model_is_not_taken_for_a_broken_one():
    x, y = torch.rand(400, 100), torch.randint(100, (400,))
    x[:40] = F.one_hot(y[:40], 100)  # A tenth is right, where guessing gives a hundredth.
    assert universal_robustness(nn.Identity(), torch.rand(10, 100), (x, y)).eps == 0


def test_a_model_without_gradients_is_not_called_robust(device):
    model, _, test, _ = halfspace(20)
    model = Then(model, before=torch.Tensor.detach).to(device)
    adversary = HeapAdversary(model, 0.3)
    with pytest.warns(UserWarning, match="did not work"):
        adversary(test[0].to(device), test[1])
        with pytest.raises(ValueError, match="did not work"):
            evaluate(model, test, adversary)
    with pytest.raises(ValueError, match="did not work"):
        pgd_accuracy(model, test, 0.3)


@pytest.mark.filterwarnings("error")
def test_images_that_are_fooled_already_need_no_gradient():
    model, _, (x, y), _ = halfspace(20)
    assert evaluate(model, (x, y + 1), HeapAdversary(model, 0.01, cap=0.01)).accuracy == 0
    # Nor do those that are right by a hair, and so past the cap.
    unsure = Then(model, lambda z: z * 1e-3)
    assert evaluate(unsure, (x, y), HeapAdversary(unsure, 0.001, cap=0.5)).accuracy == 1


def test_clean_images_must_be_in_their_bounds(device):
    model, _, (x, y), _ = halfspace(20)
    model = Then(model, before=lambda x: x / 255).to(device)
    with pytest.raises(ValueError, match="bounds="):
        evaluate(model, (x * 255, y))
    assert evaluate(model, (x * 255, y), bounds=(0, 255)).accuracy == 1
