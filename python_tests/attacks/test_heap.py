import copy
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from sat_ext import HeapAdversary

from ..toys import Then, batch, convnet

EPS = 8 / 255
both_paths = pytest.mark.parametrize("fast", [False, True])


def plain(model, x, y, eps, sharedness, steps, cap):
    """The definition, one heap at a time."""
    heaps = []
    for images, labels in zip(x.split(sharedness), y.split(sharedness), strict=True):
        delta = torch.zeros_like(images[0])
        for _ in range(steps):
            shifted = (images + delta).clamp(0, 1).requires_grad_()
            loss = F.cross_entropy(model(shifted), labels, reduction="none").clamp(max=cap)
            (grad,) = torch.autograd.grad(loss.sum(), shifted)
            delta = (delta + 2 * eps / steps * grad.sum(0).sign()).clamp(-eps, eps)
        heaps.append((images + delta).clamp(0, 1))
    return torch.cat(heaps)


def test_sharedness_one_is_standard_pgd(device):
    model = convnet().to(device, torch.float64)
    x, y = batch(device=device)
    x = (EPS + x * (1 - 2 * EPS)).double()
    expected = x
    for _ in range(7):
        expected = expected.detach().requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(model(expected), y), expected)
        expected = (x + (expected + 2 / 255 * grad.sign() - x).clamp(-EPS, EPS)).clamp(0, 1)
    adversary = HeapAdversary(model, EPS, 1, 7, step_size=2 / 255, cap=None, random_start=False)
    torch.testing.assert_close(adversary(x, y), expected.detach())


@settings(max_examples=25)
@given(
    count=st.integers(1, 10),
    sharedness=st.integers(1, 12),
    steps=st.integers(1, 4),
    dense=st.booleans(),
)
def test_matches_the_definition(device, count, sharedness, steps, dense):
    model = convnet(dense=dense).to(device, torch.float64)
    x, y = batch(count, dense=dense, device=device)
    found = HeapAdversary(model, 0.1, sharedness, steps, random_start=False)(x.double(), y)
    expected = plain(model, x.double(), y, 0.1, sharedness, steps, -math.log(0.2))
    torch.testing.assert_close(found, expected)


@both_paths
def test_heaps_of_four_four_and_two(device, fast):
    x, y = batch(10, device=device)
    x = 0.2 + 0.6 * x
    delta = HeapAdversary(convnet().to(device), EPS, 4, fast=fast)(x, y) - x
    same = (delta[:, None] - delta[None]).flatten(2).abs().amax(2) < 1e-6
    heap = torch.arange(10, device=device) // 4
    assert torch.equal(same, heap[:, None] == heap[None])


def test_an_empty_batch_comes_back_empty():
    assert HeapAdversary(convnet(), EPS, 4)(*batch(0)).shape == (0, 3, 8, 8)


def test_normalised_images_must_be_declared():
    x, y = batch()
    x[0, 0, 0, :2] = torch.tensor([0, 1])
    with pytest.raises(ValueError, match=r"range over \[-2, 2\].*mean= and std="):
        HeapAdversary(convnet(), 0.1)((x - 0.5) / 0.25, y)


@both_paths
def test_the_radius_is_in_pixels_in_every_channel(device, fast):
    x, y = batch(device=device)
    std = torch.tensor([0.1, 0.2, 0.4], device=device).view(1, 3, 1, 1)
    adversary = HeapAdversary(
        convnet().to(device), EPS, 2, mean=0.5, std=(0.1, 0.2, 0.4), fast=fast
    )
    pixels = adversary((x - 0.5) / std, y) * std + 0.5
    assert (pixels - x).abs().amax((0, 2, 3)).tolist() == pytest.approx([EPS] * 3, abs=1e-6)
    assert pixels.min() > -1e-6 and pixels.max() < 1 + 1e-6


def test_grey_levels_need_their_bounds():
    with pytest.raises(ValueError, match="8/255"):
        HeapAdversary(convnet(), 8)
    x, y = batch()
    found = HeapAdversary(convnet(), 8, bounds=(0, 255))(x * 255, y)
    assert (found - x * 255).abs().max().item() == pytest.approx(8, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_stays_in_the_ball_in_the_dtype_returned(device, dtype):
    x, y = batch(32, device=device)
    x = x.to(dtype)
    found = HeapAdversary(convnet().to(device), EPS, 2, 1, step_size=EPS)(x, y)
    assert found.dtype == dtype and found.min() >= 0 and found.max() <= 1
    assert EPS * 0.9 < (found.double() - x.double()).abs().max() <= EPS + 1e-7


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"std": (0.1, 0.2, 0.4), "x": torch.rand(6, 1, 8, 8)}, ValueError, "3 values.*1 channel"),
        ({"x": torch.zeros(6, 3, 8, 8, dtype=torch.uint8)}, TypeError, "divide by 255"),
        ({"x": torch.full((6, 3, 8, 8), math.nan)}, ValueError, "NaN"),
        ({"y": torch.zeros(6)}, ValueError, "integer class indices"),
        ({"y": torch.zeros(5, dtype=torch.long)}, ValueError, "6 images"),
        ({"y": torch.full((6,), 5)}, ValueError, "5"),
        ({"y": torch.zeros(6, 8, 8, dtype=torch.long)}, ValueError, "do not fit"),
        ({"sharedness": 0}, ValueError, "sharedness"),
        ({"std": 0}, ValueError, "std positive"),
    ],
)
def test_bad_input_is_named(device, change, error, words):
    given_ = dict(zip("xy", batch(), strict=True)) | change
    x, y = given_.pop("x").to(device), given_.pop("y").to(device)
    with pytest.raises(error, match=words):
        HeapAdversary(convnet().to(device), EPS, **given_)(x, y)


@both_paths
def test_the_model_and_the_input_are_left_alone(device, fast):
    model = convnet().to(device).train()
    model[3].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[1].weight.requires_grad_(False)
    state, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    x, y = batch(device=device)
    before = x.clone()
    found = HeapAdversary(model, EPS, 2, fast=fast)(x.requires_grad_(), y)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [m.training for m in model.modules()] == modes
    assert [p.grad is None for p in model.parameters()] == [False] + [True] * 5
    assert model[0].weight.grad.eq(1).all() and not model[1].weight.requires_grad
    assert not found.requires_grad and x.grad is None and torch.equal(x, before)


@both_paths
def test_modes_survive_a_forward_that_raises(fast):
    model = Then(convnet(), lambda z: 1 / 0).train()
    model.model[1].eval()
    modes = [m.training for m in model.modules()]
    with pytest.raises(ZeroDivisionError):
        HeapAdversary(model, EPS, fast=fast)(*batch())
    assert [m.training for m in model.modules()] == modes


@both_paths
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "autocast"])
def test_the_callers_mode_changes_nothing(device, fast, mode):
    def state():
        grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return grad, torch.is_autocast_enabled(device.type)

    model, (x, y) = convnet().to(device), batch(device=device)
    adversary = HeapAdversary(model, EPS, 2, std=(1, 1, 0.5), random_start=False, fast=fast)
    with torch.autocast(device.type) if mode == "autocast" else getattr(torch, mode)():
        before = state()
        found = adversary(x.clone(), y.clone())
        assert state() == before
    assert torch.equal(found, adversary(x, y)) and not torch.equal(found, x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: {"aux": -z, "out": z},
        lambda z: SimpleNamespace(loss=None, logits=z),
        lambda z: (z.sum(), z, None),
        lambda z: {"scores": z},
    ],
)
def test_logits_are_found_in_any_output(wrap):
    model, (x, y) = convnet(), batch()
    found, expected = (
        HeapAdversary(m, EPS, 2, random_start=False, fast=False)(x, y)
        for m in (Then(model, wrap), model)
    )
    assert torch.equal(found, expected)


def test_an_ambiguous_output_lists_its_keys():
    with pytest.raises(ValueError, match=r"'coarse' \[5\], 'fine' \[5\]"):
        HeapAdversary(Then(convnet(), lambda z: {"coarse": z, "fine": z}), EPS)(*batch())


def test_small_logits_are_upsampled():
    small = Then(convnet(dense=True), lambda z: F.avg_pool2d(z, 2)).double()
    full = Then(small, lambda z: F.interpolate(z, scale_factor=2, mode="bilinear"))
    x, y = batch(dense=True)
    found = HeapAdversary(small, EPS, 3, cap=None, random_start=False)(x.double(), y)
    torch.testing.assert_close(found, plain(full, x.double(), y, EPS, 3, 4, math.inf))


def test_dense_labels_in_any_form_and_void(device):
    x, y = batch(4, dense=True, device=device)
    y[0], y[1, :4] = 255, 255
    adversary = HeapAdversary(convnet(dense=True).to(device), EPS, random_start=False)
    found = adversary(x, y)
    assert torch.equal(found, adversary(x, y[:, None].to(torch.uint8)))
    assert torch.equal(found[0], x[0]) and torch.equal(found[1, :, :3], x[1, :, :3])
    assert found.isfinite().all() and not torch.equal(found[1], x[1])


def test_255_is_a_class_where_the_model_has_it():
    x, _ = batch(2)
    adversary = HeapAdversary(convnet(classes=300), EPS, cap=None, random_start=False)
    assert (adversary(x, torch.full((2,), 255)) != x).float().mean() > 0.9


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_broken_gradient_spares_its_heap(device, bad):
    def spoil(x):
        x.register_hook(lambda grad: grad.index_fill(0, torch.tensor([0], device=device), bad))
        return x

    model, (x, y) = convnet().to(device, torch.float64), batch(3, device=device)
    x = x.double()
    found = HeapAdversary(Then(model, before=spoil), EPS, 3, cap=None, random_start=False)(x, y)
    torch.testing.assert_close(found[1:], plain(model, x[1:], y[1:], EPS, 2, 4, math.inf))
    assert (found - x).abs().max() <= EPS + 1e-9


@pytest.mark.filterwarnings("ignore:the attack did not work")
@pytest.mark.parametrize(("slope", "moved"), [(0.0, 0.0), (1e-40, EPS)])
def test_a_tiny_gradient_makes_a_full_step(slope, moved):
    model = Then(nn.Flatten(), lambda z: torch.stack([z.sum(1) * 0, z.sum(1) * slope], 1))
    x, y = torch.full((2, 1, 2, 2), 0.5), torch.zeros(2, dtype=torch.long)
    found = HeapAdversary(model, EPS, 2, 1, random_start=False)(x, y)
    torch.testing.assert_close(found, x + moved)


def test_fp16_gradients_are_not_flushed(device):
    model = nn.Conv2d(3, 19, 1).to(device, torch.float16)
    x = torch.full((2, 3, 512, 1024), 0.5, device=device)
    y = torch.randint(19, (2, 512, 1024), device=device)
    found = HeapAdversary(model, EPS, 1, 1, cap=None, random_start=False)(x, y)
    assert found.dtype == torch.float32 and (found == x).float().mean() < 0.001


def test_starts_follow_the_seed_and_differ_between_calls(device):
    adversary, (x, y) = HeapAdversary(convnet().to(device), EPS, 2, 1), batch(device=device)
    adversary.step_size = EPS / 4
    results = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        results.append(adversary(x, y))
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])
