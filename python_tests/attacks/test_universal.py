import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sat_ext import evaluate, universal_attack
from sat_ext.attacks import problem
from sat_ext.attacks.notes import CUT_SHORT
from sat_ext.attacks.restarts import Restarts, Schedule, Style, periodic
from sat_ext.attacks.sga import Sga
from sat_ext.attacks.spgd import Spgd
from sat_ext.data import sources
from sat_ext.data.digests import digests
from sat_ext.tasks import Classification
from sat_ext.tasks.losses import CrossEntropy, MarginLoss
from sat_ext.threats import Linf

from ..toys import Then, batch, convnet, fashion, halfspace

METHODS = ["portfolio", "spgd", "sga"]


def gradient(model, x, y, delta, cap):
    shifted = (x + delta).clamp(0, 1).requires_grad_()
    loss = F.cross_entropy(model(shifted), y, reduction="none").clamp(max=cap)
    return torch.autograd.grad(loss.sum(), shifted)[0].sum(0)


def fit(method, model, data, eps):
    """The method alone, with the batches that it drew."""
    posed, drawn = problem.Problem(model, data, Linf(eps), Classification()), []
    draw = posed.batches.draw
    posed.batches.draw = lambda count: drawn.append(draw(count)) or drawn[-1]
    torch.manual_seed(1)
    return method.fit(posed, posed.ball, None)[0], drawn


@pytest.mark.parametrize("accumulated", [False, True])
def test_spgd_is_the_papers(monkeypatch, accumulated):
    if accumulated:
        monkeypatch.setitem(problem._BATCH_ELEMENTS, "cpu", 4 * 3 * 8 * 8)
    model, (x, y), eps = convnet(classes=4).double(), batch(40, classes=4), 0.1
    data = (x.double(), y)
    delta, _ = fit(Spgd(steps=1, beta=1e-30), model, data, eps)
    found, drawn = fit(Spgd(steps=30), model, data, eps)
    x, y = (torch.cat(parts).split(16) for parts in zip(*drawn, strict=True))
    assert len(x) == 30 and 0.9 * eps < delta.abs().max() < eps
    for k in range(30):
        size = 4 * eps * 0.975**k / sum(0.975**j for j in range(30))
        step = size * gradient(model, x[k], y[k], delta, -math.log(0.2)).sign()
        delta = (delta + step).clamp(-eps, eps)
    torch.testing.assert_close(found, delta)


def test_sga_steps_along_the_sum_of_its_scouts_gradients():
    model, (x, y), eps = convnet().double(), batch(40), 0.1
    found, drawn = fit(Sga(budget=120), model, (x.double(), y), eps)
    delta = torch.zeros_like(found)
    for x, y in drawn:
        scout, total = delta, 0
        for _ in range(4):
            total = total + (grad := gradient(model, x, y, scout, 9))
            scout = (scout + 0.1 * eps * grad.sign()).clamp(-eps, eps)
        delta = (delta + 0.1 * eps * total.sign()).clamp(-eps, eps)
    assert len(drawn) == 3
    torch.testing.assert_close(found, delta)


def test_a_correct_image_past_the_cap_keeps_its_gradient():
    logits = torch.zeros(2, 100)
    logits[:, 0] = 1
    _, grad = CrossEntropy(-math.log(0.2), None, until_fooled=True)(logits, torch.tensor([0, 1]))
    assert grad[0].any() and not grad[1].any()


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_the_margin_loss_climbs_a_sigmoid(targeted, dense):
    size = (3, 3) if dense else ()
    logits = torch.randn(6, 5, *size, dtype=torch.float64, requires_grad=True)
    y, width = torch.randint(5, (6, *size)), torch.full((6,), 0.5, dtype=torch.float64)
    output, direction = MarginLoss(2.0, False, None, targeted)(logits, y, width, width * 0, -width)
    (found,) = torch.autograd.grad(output, logits, direction)
    sharp = logits / 2 * 8
    others = sharp.scatter(1, y[:, None], -math.inf).logsumexp(1)
    margin = (others - sharp.gather(1, y[:, None])[:, 0]) / 8
    count = torch.sigmoid((-margin if targeted else margin) / 0.5).sum()
    # The two differ by a positive factor, which no signed step sees.
    torch.testing.assert_close(
        found, 4 * torch.autograd.grad(count, logits)[0], rtol=1e-4, atol=1e-6
    )


def test_a_tile_gets_the_gradient_of_all_its_copies():
    grad, tile = torch.randn(2, 7, 10), torch.zeros(2, 4, 4, requires_grad=True)
    (summed,) = torch.autograd.grad((tile.repeat(1, 2, 3)[:, :7, :10] * grad).sum(), tile)
    torch.testing.assert_close(periodic(grad, 4), summed.repeat(1, 2, 3)[:, :7, :10] / 6)


@pytest.mark.parametrize("method", METHODS)
def test_finds_the_best_perturbation_of_a_linear_model(device, method):
    model, data, _, _ = halfspace()
    uap = universal_attack(model.to(device), data, 0.09, method=method, budget=1000)
    best = 0.09 * model[1].weight[1].detach().sign()
    torch.testing.assert_close(uap.delta.flatten(), best)
    assert uap.notes == (CUT_SHORT,) and uap.method == method and 700 < uap.evaluations <= 1200


def test_the_default_beats_the_paper_at_equal_cost():
    model, data, test = fashion()

    def error(method):
        """One run of either is a matter of luck. The means lie about 0.1 apart."""
        runs = (universal_attack(model, data, 24 / 255, method=method, budget=3200) for _ in "abcd")
        return sum(evaluate(model, test, uap).error_rate for uap in runs) / 4

    assert error("portfolio") > (paper := error("spgd"))
    assert paper > evaluate(model, test).error_rate + 0.05


@pytest.mark.parametrize("method", METHODS)
def test_a_target_is_hit(method):
    model, data, (x, _) = fashion()
    uap = universal_attack(model, data, 50 / 255, target=8, method=method, budget=2000)
    assert (model(uap(x)).argmax(1) == 8).float().mean() > 0.9


def test_a_scene_is_painted(device):
    model = nn.Conv2d(3, 3, 1, bias=False).to(device)
    nn.init.dirac_(model.weight)
    x, scene = 0.4 + 0.2 * torch.rand(20, 3, 8, 8, device=device), torch.randint(3, (8, 8))
    uap = universal_attack(model, x, 0.15, target=scene, budget=300)
    assert torch.equal(model(uap(x)).argmax(1).cpu(), scene.expand(20, 8, 8))


@pytest.mark.parametrize("method", METHODS)
def test_nothing_changes_outside_the_mask(device, method):
    mask = torch.zeros(8, 8, dtype=torch.bool)
    mask[2:5, 3:6] = True
    model = convnet().to(device)
    delta = universal_attack(
        model, batch(30), 0.1, mask=mask, method=method, budget=200
    ).delta.cpu()
    assert not delta[:, ~mask].any() and 0 < delta.abs().max() <= 0.1 + 1e-8


def test_a_tile_ignores_the_gradient_outside_the_mask():
    linear, mask = nn.Linear(16, 2, bias=False), torch.zeros(4, 4)
    mask[:2, :2] = 1
    linear.weight.data = torch.stack([torch.zeros(16), 2 * mask.flatten() - 1])
    data = torch.full((4, 1, 4, 4), 0.5), torch.zeros(4, dtype=torch.long)
    model = nn.Sequential(nn.Flatten(), linear)
    posed = problem.Problem(model, data, Linf(0.1, mask), Classification(), fast=False)
    start = Restarts.of([Style(tile=2)], posed.ball.zeros(), posed.ball.radius)
    found = 0.1 * start.climb(posed, Schedule(2, 4, 1.0, 1.0), 0.75).directions
    assert torch.equal(found[0, 0], 0.1 * mask)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("wide", ["model", "images"])
def test_the_model_and_the_images_may_differ_in_precision(method, wide):
    model, (x, y), _, _ = halfspace(50)
    model, x = (model.double(), x) if wide == "model" else (model, x.double())
    uap = universal_attack(model, (x, y), 0.09, method=method, budget=1e3)
    assert torch.equal(uap.delta.flatten() > 0, model[1].weight[1] > 0)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_model_is_attacked():
    model, data, test, _ = halfspace(50)
    scripted = torch.jit.script(model)
    uap = universal_attack(scripted, data, 0.19, budget=300)
    assert evaluate(scripted, test, uap).error_rate == 1


def test_a_learned_query_does_not_stop_the_count_of_flops():
    class Queried(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.layer = nn.Parameter(torch.rand(1, 7)), nn.Linear(7, 3)

        def forward(self, x):
            return self.layer(x) * self.layer(self.query.expand_as(x))

    task = problem.Problem(Queried(), torch.rand(5, 7), Linf(0.1), Classification())
    assert task.flops == 2 * 2 * (2 * 7 * 3)  # Two passes through two products.


@pytest.mark.parametrize(("kind", "name"), [(Spgd, "steps"), (Sga, "inner_batch")])
def test_a_methods_counts_are_checked(kind, name):
    with pytest.raises(ValueError, match=f"{name} must be a whole number"):
        kind(**{name: 0})


def test_the_radius_is_in_pixels():
    x, y = batch(30)
    std = torch.tensor([0.1, 0.2, 0.4]).view(3, 1, 1)
    uap = universal_attack(convnet(), ((x - 0.5) / std, y), 0.03, mean=0.5, std=std, budget=300)
    change = (uap((x - 0.5) / std) * std + 0.5 - x).abs().amax((0, 2, 3))
    assert change.tolist() == pytest.approx([0.03] * 3, abs=1e-6)


@pytest.mark.parametrize("streamed", [False, True])
def test_without_labels_it_uses_the_predictions_and_says_so(monkeypatch, streamed):
    model, (x, _), test, _ = halfspace()
    if streamed:
        monkeypatch.setattr(sources, "_MEMORY", 1000)
    uap = universal_attack(model, DataLoader(TensorDataset(x), 7), 0.19, budget=600)
    assert "predictions" in uap.notes[0] and evaluate(model, test, uap).fooling_rate > 0.99


@pytest.mark.parametrize(
    ("method", "flaw"),
    [*((m, "rounds") for m in ("spgd", "sga", "deepfool")), *((m, "constant") for m in METHODS)],
)
def test_without_gradients_it_is_noise_and_says_so(method, flaw):
    model, data, _ = fashion()
    if flaw == "rounds":
        model = Then(model, before=lambda x: (x * 255).round() / 255)
    else:
        model = Then(model, lambda z: torch.arange(10.0).expand(len(z), 10))
    uap = universal_attack(model, data, 0.2, method=method, budget=100)
    assert not uap.reliable and any(
        "Unreliable" in note and "gradient" in note for note in uap.notes
    )
    assert flaw == "constant" or uap.delta.abs().mean() == pytest.approx(0.2)


def test_one_label_among_void_ones_is_enough():
    model, (x, y), _, _ = halfspace()
    y[1:] = 255
    found, _ = fit(Spgd(steps=4, batch_size=len(x)), model, (x, y), 0.02)
    torch.testing.assert_close(found.flatten(), 0.02 * model[1].weight[1].detach().sign())


@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_it_knows_the_images_that_it_was_fitted_on(monkeypatch, memory):
    monkeypatch.setattr(sources, "_MEMORY", memory)
    model, (x, y), _, _ = halfspace(30)
    uap = universal_attack(model, TensorDataset(x, y), 0.05, method="spgd", budget=100)
    assert sorted(uap.fitted_on.tolist()) == sorted(digests(x, uap.space).tolist())


def test_it_follows_the_seed_in_any_mode():
    model, data = convnet(), batch(30)
    deltas = []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        torch.manual_seed(3)
        with mode():
            deltas.append(universal_attack(model, data, 0.1, budget=200).delta)
    assert torch.equal(deltas[0], deltas[1]) and torch.equal(deltas[0], deltas[2])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"eps": 8}, "8/255"),
        ({"target": 5}, "target 5 is not one of the model's 5 classes"),
        ({"target": 255}, "target 255"),
        ({"target": torch.zeros(8, 8, dtype=torch.long)}, "one class index"),
        ({"mask": torch.ones(4, 4)}, r"mask of shape \[4, 4\]"),
        ({"mask": torch.zeros(8, 8)}, "not all be 0"),
        ({"method": "pgd"}, "one of portfolio, spgd"),
        ({"method": Spgd}, "one of portfolio, spgd"),
        ({"budget": 0}, "budget"),
        ({"target": 0, "ignore_index": 0}, "all void"),
        ({"data": (torch.randn(9, 3, 8, 8), None)}, "mean= and std="),
        ({"data": (torch.rand(9, 3, 8, 8), torch.full((9,), 5))}, "label 5"),
        ({"data": (torch.rand(9, 3, 8, 8), torch.full((9,), 255))}, "every label is void"),
        ({"data": (torch.rand(0, 3, 8, 8), None)}, "no images"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        universal_attack(convnet(), **{"data": batch(9), "eps": 0.1, "budget": 50} | arguments)
