import copy
import warnings

import pytest
import torch
from torch import nn

from python_tests.toys import Then, batch, convnet, halfspace, quantised
from sat_ext import HeapAdversary, pgd_accuracy
from sat_ext.attacks.straight_through import StraightThrough, rounds

# Each keeps six bits, so that on average it is the identity.
SIX_BITS = {
    "round": lambda x: (x * 63).round() / 63,
    "floor": lambda x: torch.floor(x * 63 + 0.5) / 63,
    "ceil": lambda x: torch.ops.aten.ceil.default(x * 63) / 63,
    "trunc in place": lambda x: x.mul_(63).trunc_().div_(63),
    "result unused": lambda x: (y := x * 63, y.round_(), y / 63)[-1],
    "decimals": lambda x: torch.round(x * 0.63, decimals=2) / 0.63,
    "floor division": lambda x: x // (1 / 63) / 63,
    "rounding mode": lambda x: torch.div(x * 252, 4, rounding_mode="floor") / 63,
    "remainder": lambda x: x - x % (1 / 63),
    "cast": lambda x: (x * 63).to(torch.uint8).to(x.dtype) / 63,
    "integer arithmetic": lambda x: ((x * 255).long().clamp(max=255) // 4 * 4).mT.mT / 255,
    "shifts": lambda x: ((x * 255).byte() >> 2 << 2).float() / 255,
    "bit mask": lambda x: ((x * 255).int() & 0xFC).type_as(x) / 255,
}


def gradient(model, x):
    x = x.clone().requires_grad_()
    output = model(x.clone())
    return output, torch.autograd.grad(output.sum(), x)[0]


@pytest.mark.parametrize("name", SIX_BITS)
def test_rounding_keeps_its_values_and_gets_the_gradient_of_the_identity(name, device):
    model, x = Then(nn.Identity(), before=SIX_BITS[name]), batch(device=device)[0]
    output, grad = gradient(StraightThrough(model), x)
    assert rounds(model, x) and torch.equal(output, model(x.clone()))
    torch.testing.assert_close(grad, torch.ones_like(x))


def test_an_exported_model_is_seen_through():
    x = batch()[0]
    model = Then(nn.Identity(), before=lambda x: (x * 63).round().byte().float() / 63)
    _, grad = gradient(StraightThrough(torch.export.export(model, (x,)).module()), x)
    torch.testing.assert_close(grad, torch.ones_like(x))


def test_rounding_that_does_not_depend_on_the_images_does_not_count():
    assert not rounds(Then(convnet(), lambda z: z * torch.tensor(2.5).round().long()), batch()[0])


def test_integers_that_serve_as_indices_cost_no_gradient():
    x = batch()[0].flatten(1)
    model = Then(nn.Identity(), before=lambda x: x.gather(1, (x * 9).long()))
    assert torch.equal(gradient(StraightThrough(model), x)[1], gradient(model, x)[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_quantised_model_gets_about_the_gradient_of_its_original(kind):
    model, x = convnet(), batch(64)[0]
    small = quantised(copy.deepcopy(model), x, kind)
    output, grad = gradient(StraightThrough(small), x)
    assert torch.equal(output, small(x))
    assert torch.cosine_similarity(grad.flatten(), gradient(model, x)[1].flatten(), 0) > 0.95


def test_per_image_attacks_see_through_rounding(device):
    model, _, (x, y), distances = halfspace()
    model = Then(model, before=lambda x: (x * 255).round() / 255).to(device)
    eps, x, y = float(distances.median()), x.to(device), y.to(device)
    with warnings.catch_warnings(action="error"):
        x_adv = HeapAdversary(model, eps, steps=8, cap=None)(x, y)
    assert model(x_adv).argmax(1).float().mean().item() == pytest.approx(0.5, abs=0.04)
    assert pgd_accuracy(model, (x, y), eps) == pytest.approx(0.5, abs=0.04)
