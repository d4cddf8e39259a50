"""Attacks in 16 bits are as strong as in float32, or else they are not made in 16 bits."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sat_ext import HeapAdversary
from sat_ext.accelerator import Accelerator, selection
from sat_ext.data import fashion_sample

from ..toys import Then, fashion


@pytest.fixture
def use(device, monkeypatch):
    """Any CPU will do: without the instructions it is slow, but has the same arithmetic."""

    def use(dtype):
        on_card = device.type == "cuda"
        if on_card and dtype == torch.bfloat16 and not selection.has_fast_bfloat16(device):
            pytest.skip("the card has no bfloat16")
        monkeypatch.setattr(selection, "fast_dtype", lambda device: dtype)
        name = "bf16" if dtype == torch.bfloat16 else "fp16"
        supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", lambda: False)
        if not (on_card or supported()):
            monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    return use


def small_model(device):
    layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(*layers).to(device).eval()


def heap_gradients(network, x, direction, sharedness):
    grad, group = network.gradient(x, (direction,), lambda *both: both, sharedness)
    return (grad.unflatten(0, (-1, sharedness // group)).sum(1),)


@pytest.mark.cuda
def test_each_card_gets_its_own_precision():
    adversary = HeapAdversary(small_model("cuda"), 0.1)
    adversary(torch.rand(4, 3, 8, 8).cuda(), torch.arange(4).cuda())
    major = torch.cuda.get_device_capability()[0]
    expected = torch.bfloat16 if major > 7 else torch.float16 if major == 7 else torch.float32
    assert adversary.execution.dtype == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("sharedness", "eps"), [(1, 4 / 255), (8, 24 / 255)])
def test_the_error_is_within_a_point_of_float32s(device, use, dtype, sharedness, eps):
    use(dtype)
    model = copy.deepcopy(fashion()[0]).to(device)
    # A heap's images flip together: over 250 heaps rounding alone moves the error by 0.35 points
    # (one standard deviation), so heaps are attacked twice, from different starts.
    repeats = min(sharedness, 2)
    x, y = (torch.cat([part] * repeats).to(device) for part in fashion_sample().test.tensors())
    errors = {}
    for fast in (True, False):
        torch.manual_seed(0)
        adversary = HeapAdversary(model, eps, sharedness, fast=fast)
        attacked = adversary(x, y)
        with torch.no_grad():
            errors[adversary.execution.dtype] = (model(attacked).argmax(1) != y).float().mean()
            clean = (model(x).argmax(1) != y).float().mean()
    assert errors[torch.float32] > clean + 0.08
    assert abs(errors[dtype] - errors[torch.float32]) <= 0.01


@pytest.mark.parametrize("gain", [1e-2, 1, 1e3])
@pytest.mark.parametrize("sharedness", [1, 2])
def test_float16_keeps_gradients_of_any_size_and_their_weights(device, use, gain, sharedness):
    use(torch.float16)
    model, x = small_model(device), torch.rand(8, 3, 8, 8, device=device)
    model[-1].weight.data *= gain
    model[-1].bias.data *= gain
    sizes = torch.tensor([1e-30, 3e-30, 1e-9, 1e-12, 1, 0.3, 1e-3, 1e12], device=device)
    direction = torch.randn(8, 4, device=device) * sizes[:, None]
    leaf = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(model(leaf), leaf, direction)
    expected = expected.unflatten(0, (-1, sharedness)).sum(1).flatten(1).double()
    accelerator = Accelerator(model, True, lambda logits: logits)
    for _ in range(3):
        (found,) = accelerator.run(heap_gradients, x, direction, sharedness=sharedness)
        assert ((found.flatten(1) - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()
    assert accelerator.execution.dtype == torch.float16
    assert accelerator.execution.graph == (device.type == "cuda")  # So it never waits.


def test_float16_moves_confident_images_as_float32_does(device, use):
    use(torch.float16)
    model, x = small_model(device), torch.rand(6, 3, 8, 8, device=device)
    model[-1].bias.data = torch.tensor([10.0, -20, -22, -24], device=device)
    y = torch.zeros(6, dtype=torch.long, device=device)  # Its loss is about 1e-13.
    fast, plain = (HeapAdversary(model, 0.05, random_start=False, fast=f) for f in (True, False))
    found, expected = fast(x, y) - x, plain(x, y) - x
    assert fast.execution.dtype == torch.float16 and expected.abs().mean() > 0.04
    assert F.cosine_similarity(found.flatten(1), expected.flatten(1)).min() > 0.95


@pytest.mark.parametrize(
    ("after", "reason"),
    [(lambda z: z.softmax(1), "softmax"), (lambda z: z * 1e6, "output differed")],
)
def test_a_model_that_float16_cannot_hold_stays_in_float32(device, use, after, reason):
    use(torch.float16)
    adversary = HeapAdversary(Then(small_model(device), after), 0.1, cap=None)
    adversary(torch.rand(4, 3, 8, 8, device=device), torch.arange(4, device=device))
    assert adversary.execution.dtype == torch.float32 and reason in str(adversary.execution)


def test_a_model_that_bfloat16_ruins_stays_in_float32_until_that_passes(device, use):
    use(torch.bfloat16)
    model = small_model(device)
    nn.init.constant_(model[-1].bias, 1e3)  # Rounding the logits loses their differences.
    adversary = HeapAdversary(model, 0.1, steps=1)
    x, y = torch.rand(4, 3, 8, 8, device=device), torch.arange(4, device=device)
    adversary(x, y)
    assert (adversary.execution.path, adversary.execution.dtype) == ("frozen", torch.float32)
    assert "not in bfloat16" in str(adversary.execution)
    nn.init.zeros_(model[-1].bias)
    for _ in range(64):
        adversary(x, y)
    assert adversary.execution.dtype == torch.bfloat16
