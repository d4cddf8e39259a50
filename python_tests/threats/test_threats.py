"""Each threat in each attack, against what is known of linear models and against torchattacks."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

from sat_ext import (
    L2,
    HeapAdversary,
    Linf,
    Perturbation,
    evaluate,
    pgd_accuracy,
    risk_ladder,
    universal_attack,
    universal_robustness,
)
from sat_ext.attacks import Spgd
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.units import Unit

from ..toys import Then, batch, convnet, halfspace

STD = torch.tensor([0.1, 0.2, 0.4]).view(3, 1, 1)


def l2_halfspace(count=400):
    """`halfspace`, with the best direction and each test image's Euclidean distance."""
    model, fit, test, distances = halfspace(count)
    w = model[1].weight[1].detach()
    return model, fit, test, w / w.norm(), distances * w.abs().sum() / w.norm()


def test_threats_compare_by_value():
    mask = torch.eye(4)
    assert L2(1) == L2(1.0) != Linf(1.0) and L2(1) != L2(2) and L2(1, mask) != L2(1)
    assert len({Linf(0.1, mask), Linf(0.1, mask.bool()), Linf(0.1, 1 - mask)}) == 2
    assert pickle.loads(pickle.dumps(L2(1, mask))) == copy.deepcopy(L2(2, mask)).sized(1)
    assert (str(Linf(8 / 255)), str(L2(5))) == ("8 grey levels", "5 in l2 norm")


@pytest.mark.parametrize("threat", [Linf(0.1, torch.eye(8)), L2(0.5, torch.eye(8)), L2(0.5)])
def test_noise_is_as_large_as_allowed_and_a_start_is_within(device, threat):
    ball = threat.ball(PixelSpace.of((0, 1), 0.5, STD), torch.zeros(2, 3, 8, 8, device=device))
    noise, start = (delta[0].cpu() * STD for delta in (ball.noise(), ball.start()))
    order = 2 if isinstance(threat, L2) else math.inf
    assert noise.norm(order) == pytest.approx(threat.eps) and 0 < start.norm(order) < threat.eps
    assert int(noise.count_nonzero()) == (192 if threat.mask is None else 24)


def test_l2_at_sharedness_one_is_torchattacks_pgdl2(device):
    torchattacks = pytest.importorskip("torchattacks")
    model, (x, y) = convnet().to(device, torch.float64), batch(device=device)
    x = 0.3 + 0.4 * x.double()
    theirs = torchattacks.PGDL2(model, 0.5, 0.2, 10, random_start=False, eps_for_division=0)(x, y)
    ours = HeapAdversary(model, threat=L2(0.5), steps=10, step_size=0.2, cap=None)
    ours.random_start = False
    torch.testing.assert_close(ours(x, y), theirs)
    assert (theirs - x).flatten(1).norm(dim=1).tolist() == pytest.approx([0.5] * 6)


@pytest.mark.parametrize("fast", [False, True])
def test_l2_is_measured_in_pixels_however_the_images_are_normalised(device, fast):
    # Smooth, so that rounding in bfloat16 flips no ReLU.
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Softplus(), nn.Flatten(), nn.Linear(144, 5))
    network, (x, y), std = network.to(device), batch(device=device), STD.to(device)
    x, same = 0.3 + 0.4 * x, {"threat": L2(0.5), "sharedness": 4, "cap": None}
    same["random_start"] = False
    plain = HeapAdversary(Then(network, before=lambda x: (x - 0.5) / std), fast=False, **same)(x, y)
    normalised = HeapAdversary(network, mean=0.5, std=STD, fast=fast, **same)((x - 0.5) / std, y)
    found, expected = (images.sub(x).flatten(1) for images in (normalised * std + 0.5, plain))
    assert found.norm(dim=1).tolist() == pytest.approx([0.5] * 6, abs=1e-5)
    assert torch.cosine_similarity(found, expected).min() > 0.99


@pytest.mark.parametrize("method", ["portfolio", "spgd", "sga", "deepfool"])
@pytest.mark.parametrize("masked", [False, True])
def test_every_attack_finds_the_best_l2_perturbation_of_a_linear_model(device, method, masked):
    model, fit, _, best, _ = l2_halfspace()
    mask = torch.ones(4, 4).tril() if masked else None
    best = nn.functional.normalize(best * mask.flatten(), dim=0) if masked else best
    uap = universal_attack(model.to(device), fit, threat=L2(0.3, mask), method=method, budget=2000)
    assert uap.threat == L2(0.3, mask)
    torch.testing.assert_close(uap.delta.flatten().cpu(), 0.3 * best, atol=0.006, rtol=0)


@pytest.mark.parametrize("method", ["portfolio", Spgd(steps=40)])
def test_the_search_finds_the_exact_l2_radius_of_a_linear_model(device, method):
    model, fit, test, _, distances = l2_halfspace()
    result = universal_robustness(model.to(device), fit, test, norm="l2", method=method)
    exact = distances.sort().values[299].item()
    assert exact <= result.eps <= exact * 1.02 and result.reliable
    assert result.perturbation.threat == L2(result.eps) and result.noise.error_rate < 0.5


def test_the_analyses_keep_to_the_l2_ball(device):
    model, _, test, _, distances = l2_halfspace(100)
    within, model = (distances < 0.4).float().mean().item(), model.to(device)
    assert pgd_accuracy(model, test, threat=L2(0.4)) == pytest.approx(1 - within, abs=0.011)
    ladder = risk_ladder(model, test, Perturbation(torch.zeros(1, 4, 4), threat=L2(0.4)))
    assert ladder[1] == pytest.approx(within, abs=0.011) and 0.2 < within < 0.8


def test_an_l2_perturbation_is_saved_with_its_threat_and_keeps_to_it_in_bytes(tmp_path):
    model, fit, test, _, _ = l2_halfspace()
    universal_attack(model, fit, threat=L2(0.45), budget=500).save(tmp_path / "uap")
    uap, pixels = Perturbation.load(tmp_path / "uap"), (test[0] * 255).to(torch.uint8)
    assert uap.threat == L2(0.45) and evaluate(model, test, uap).error_rate > 0.5
    for levels in torch.linspace(2, 60, 30).tolist():
        small = Perturbation(uap.delta / 0.45 * levels / 255, threat=L2(levels / 255))
        change = (small(pixels).float() - pixels)[0]
        assert change.norm() <= levels and (change - small.delta * 255).abs().max() < 1


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, TypeError, "either eps"),
        ({"eps": 0.1, "threat": L2(1)}, TypeError, "either eps"),
        ({"threat": "l2"}, TypeError, "such as L2"),
        ({"threat": L2(2000)}, ValueError, "2000/255"),
        ({"threat": L2(1, torch.ones(8)), "mask": torch.ones(8)}, TypeError, "mask already"),
    ],
)
def test_a_bad_threat_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        universal_attack(convnet(), batch(), **arguments)


def test_a_perturbation_shows_its_norm():
    assert "threat=L2(eps=2.0)" in repr(Perturbation(torch.zeros(1, 2, 2), threat=L2(2.0)))


def test_a_radius_that_no_image_has_room_for_is_refused_with_the_largest():
    with pytest.raises(ValueError, match="eps=40 is wider than the 16 that"):
        L2(40).check(PixelSpace(), (1, 16, 16))


def test_a_threat_that_could_not_be_loaded_is_not_saved(tmp_path):
    class Own(L2):
        unit = Unit("own", "of my own")

    with pytest.raises(ValueError, match="could not be loaded"):
        Perturbation(torch.zeros(1, 2, 2), threat=Own(1.0)).save(tmp_path / "uap.safetensors")
    assert not any(tmp_path.iterdir())
