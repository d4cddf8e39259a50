"""Through the public adversary: which path runs, that nothing goes stale, and how strong it is."""

import copy
import gc
import random
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sat_ext import HeapAdversary
from sat_ext.accelerator import selection
from sat_ext.accelerator.check import without_tf32
from sat_ext.accelerator.networks import Network

from ..toys import fashion

EPS = 0.05
SIGN = 1.0
settings = types.ModuleType("settings")
settings.sign = 1.0


@dataclass(slots=True)
class Section:
    sign: float = 1.0


def global_sign():
    return SIGN * settings.sign


class Net(nn.Module):
    """Reads a sign from every kind of place. Flipping any of them turns the gradient around."""

    class_sign = 1.0

    def __init__(self, traceable=True):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 4)
        self.act, self.traceable = nn.ReLU(), traceable
        self.sign, self.signs, self.array = 1.0, {"a": [1.0]}, np.ones(1)
        self.config = types.SimpleNamespace(section=Section())
        self.tensor, self.function = torch.tensor(1.0), lambda x: x
        self.register_buffer("buffer", torch.ones(1))

    def forward(self, x):
        if not self.traceable and x.shape[-1] == 0:
            return x
        sign = self.sign * self.class_sign * self.signs["a"][0] * self.config.section.sign
        sign = sign * global_sign() * self.array.item() * (self.tensor * 1) * (self.buffer * 1)
        features = self.act(self.norm(self.conv(self.function(x))))
        return self.head(features.mean((2, 3))) * sign


def batch(device="cpu", count=6, side=8):
    x = torch.rand(count, 3, side, side, device=device) * 0.8 + 0.1
    return x, torch.randint(4, (count,), device=device)


def one_step(model, **options):
    return HeapAdversary(model, EPS, 2, 1, cap=None, random_start=False, **options)


def assert_current(adversary, model, x, y):
    """Called three times, so that a GPU warms up, captures and replays."""
    leaf = x.clone().requires_grad_()
    training = model.training
    (grad,) = torch.autograd.grad(F.cross_entropy(model.eval()(leaf), y), leaf)
    model.train(training)
    heaps = torch.cat([heap.sum(0).expand_as(heap) for heap in grad.split(2)])
    for _ in range(3):
        step = (adversary(x, y) - x) / adversary.eps
        slack = 0.1 if adversary.execution.dtype == torch.bfloat16 else 0.03
        assert ((step * heaps).sum() / heaps.abs().sum()).item() == pytest.approx(1, abs=slack)


def fused_step(model, _):
    """Fused optimizers change a weight without touching its version counter."""
    model.head.weight.grad = 2 * model.head.weight.detach()
    torch.optim.SGD([model.head.weight], lr=1, fused=True).step()


def load_other_weights(model, _, **options):
    model.load_state_dict(Net().to(model.buffer.device).state_dict(), **options)


CHANGES = {
    "optimizer step": fused_step,
    "load_state_dict": load_other_weights,
    "assigned state": lambda m, patch: load_other_weights(m, patch, assign=True),
    "new storage": lambda m, _: setattr(m.conv.weight, "data", -m.conv.weight.data),
    "there and back": lambda m, _: m.double().float().conv.weight.data.neg_(),
    "running statistics": lambda m, _: m.norm.running_var.data[::2].fill_(1e-3),
    "buffer": lambda m, _: m.buffer.data.neg_(),
    "replaced layer": lambda m, _: setattr(m, "conv", nn.Conv2d(3, 8, 1).to(m.buffer.device)),
    "replaced activation": lambda m, _: setattr(m, "act", nn.PReLU(1, -3).to(m.buffer.device)),
    "layer's attribute": lambda m, _: setattr(m.conv, "stride", (3, 3)),
    "attribute": lambda m, _: setattr(m, "sign", -1.0),
    "nested container": lambda m, _: m.signs["a"].insert(0, -1.0),
    "config object": lambda m, _: setattr(m.config.section, "sign", -1.0),
    "array": lambda m, _: m.array.fill(-1),
    "plain tensor": lambda m, _: m.tensor.neg_(),
    "function": lambda m, _: setattr(m, "function", lambda x: 1 - x),
    "class attribute": lambda _, patch: patch.setattr(Net, "class_sign", -1.0),
    "global": lambda _, patch: patch.setitem(globals(), "SIGN", -1.0),
    "another module's global": lambda _, patch: patch.setattr(settings, "sign", -1.0),
    "hook": lambda m, _: m.head.register_forward_hook(lambda _, __, out: -out),
}


@pytest.mark.parametrize("path", ["frozen", "autocast"])
@pytest.mark.parametrize("change", CHANGES)
def test_nothing_goes_stale(device, monkeypatch, change, path):
    monkeypatch.setattr(selection, "fast_dtype", lambda device: torch.float32)
    model = Net(traceable=path == "frozen").to(device)
    adversary, (x, y) = one_step(model), batch(device)
    before = adversary(x, y)
    assert_current(adversary, model, x, y)
    CHANGES[change](model, monkeypatch)
    assert_current(adversary, model, x, y)
    assert not torch.equal(adversary(x, y), before)
    assert adversary.execution.path == ("original" if change == "hook" else path)


def test_new_shapes_radii_and_dtypes(device):
    model = Net().to(device)
    adversary = one_step(model)
    for count, side, eps in [(6, 8, EPS), (3, 8, EPS), (6, 11, EPS), (6, 8, 0.01)]:
        adversary.eps = eps
        assert_current(adversary, model, *batch(device, count, side))
    assert adversary.execution.graph == (device.type == "cuda")
    x, y = batch(device)
    assert_current(adversary, model.double(), x.double(), y)
    assert "not in float32" in str(adversary.execution)


def test_training_does_not_prepare_the_model_again(device):
    model = Net().to(device)
    adversary, (x, y) = one_step(model), batch(device)
    optimizer, networks = torch.optim.Adam(model.parameters()), set()
    for _ in range(3):
        F.cross_entropy(model(adversary(x, y)), y).backward()
        optimizer.step()
        networks.add(adversary._pgd.accelerator._network)
    assert len(networks) == 1


def test_a_replaced_network_is_freed():
    model = Net()
    adversary = one_step(model)
    adversary(*batch())
    network = weakref.ref(adversary._pgd.accelerator._network)
    model.sign = -1.0
    adversary(*batch())
    gc.collect()
    assert network() is None


def test_results_are_kept_and_random_starts_follow_the_seed(device):
    adversary, (x, y) = HeapAdversary(Net().to(device), EPS, 2, 1, step_size=0), batch(device)
    torch.manual_seed(1)
    results = [(result := adversary(x, y), result.clone()) for _ in range(4)]
    assert len({result.sum().item() for result, _ in results}) == 4
    torch.manual_seed(1)
    for result, saved in results:
        assert torch.equal(result, saved) and torch.equal(adversary(x, y), saved)


def counts_calls(model):
    def function(x):
        model.calls = getattr(model, "calls", 0) + 1
        return x

    return function


def doubly_steep(x):
    """Traced as the identity."""
    return 2 * x - x.detach() if torch.is_tensor(x) else x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (counts_calls, "changes itself"),
        (lambda m: lambda x: x + 0 * m.norm.num_batches_tracked.add_(1), "changes itself"),
        (lambda _: lambda x: x + 0 * random.random(), "random numbers"),
        (lambda _: lambda x: x + 0 * np.random.rand(), "random numbers"),
        (lambda _: lambda x: x + 0 * torch.rand(()), "random numbers"),
        (lambda _: doubly_steep, "its gradient differed from the model's own by 50%"),
        (lambda _: lambda x: x + 3 * x.mean(0), "differed from the model's own"),
        (lambda _: lambda x: x.view(6, 3, 8, 8), "fails on two images"),
    ],
)
def test_some_models_run_unchanged_and_the_user_is_told_why(function, reason):
    model = Net()
    model.function = function(model)
    adversary, (x, y) = one_step(model), batch()
    assert torch.equal(adversary(x, y), one_step(model, fast=False)(x, y))
    execution = adversary.execution
    assert (execution.path, execution.dtype) == ("original", torch.float32)
    assert reason in str(execution)


def test_a_model_that_keeps_changing_is_not_prepared_every_time():
    model = Net()
    adversary, (x, y) = one_step(model), batch()
    for call in range(6):
        model.sign = 1.0 + call
        adversary(x, y)
    assert "changes between all calls" in str(adversary.execution)
    assert_current(adversary, model, x, y)
    assert adversary.execution.path == "frozen"


def test_hooks_see_every_pass():
    model, seen = Net(), []
    model.conv.register_forward_hook(lambda _, inputs, out: seen.append((len(out), out.dtype)))
    adversary = HeapAdversary(model, EPS, steps=3)
    adversary(*batch())
    assert seen == [(6, torch.float32)] * 3 and "hooks" in str(adversary.execution)


def test_one_argument_turns_it_all_off(device):
    adversary = one_step(Net().to(device), fast=False)
    assert adversary.execution is None
    for _ in range(3):
        adversary(*batch(device))
    assert str(adversary.execution) == "original model in float32 (fast=False)"


def test_the_check_leaves_tf32_following_the_users_setting(monkeypatch):
    levels = torch.backends.cudnn.conv, torch.backends.cuda.matmul

    def under(setting):
        monkeypatch.setattr(torch.backends, "fp32_precision", setting)
        return [level.fp32_precision for level in levels]

    before = under("ieee"), under("tf32")
    with without_tf32():
        assert [level.fp32_precision for level in levels] == ["ieee"] * 2
    assert (under("ieee"), under("tf32")) == before


@pytest.fixture
def _bfloat16(device, monkeypatch):
    """Any CPU will do: without the instructions it is slow, but has the same arithmetic."""
    if device.type == "cuda" and not selection.has_fast_bfloat16(device):
        pytest.skip("the card has no bfloat16")
    monkeypatch.setattr(selection, "has_fast_bfloat16", lambda device: True)
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.mark.usefixtures("_bfloat16")
def test_a_model_that_bfloat16_ruins_stays_in_float32(device):
    model = Net().to(device)
    nn.init.constant_(model.head.bias, 1e3)  # Rounding the logits loses their differences.
    adversary, (x, y) = one_step(model), batch(device)
    assert_current(adversary, model, x, y)
    assert (adversary.execution.path, adversary.execution.dtype) == ("frozen", torch.float32)
    assert "not in bfloat16" in str(adversary.execution)
    nn.init.zeros_(model.head.bias)
    for _ in range(64):
        adversary(x, y)
    assert adversary.execution.dtype == torch.bfloat16  # It gets another chance.


def test_a_model_that_needs_its_own_layout_gets_it():
    model = Net(traceable=False)
    model.function = lambda x: x.view(len(x), -1).view(x.shape)
    adversary = one_step(model)
    assert_current(adversary, model, *batch())
    assert adversary.execution.path == "autocast"
    assert "not channels-last" in str(adversary.execution)


def test_a_layer_outside_the_module_tree_is_shared_too():
    model = Net()
    model.hidden = [nn.Conv2d(3, 3, 1, bias=False)]
    model.function = lambda x: model.hidden[0](x)
    adversary, (x, y) = one_step(model), batch()
    for _ in range(2):
        assert_current(adversary, model, x, y)
        model.hidden[0].weight.data.neg_()


@pytest.mark.usefixtures("_bfloat16")
@pytest.mark.parametrize(("sharedness", "eps"), [(1, 4 / 255), (8, 24 / 255)])
def test_bfloat16_attacks_as_strongly_as_float32(device, sharedness, eps):
    model, _, test = fashion()
    model, x, y = (item.to(device) for item in (copy.deepcopy(model), *test))
    gains = {}
    for fast in (True, False):
        torch.manual_seed(0)
        adversary = HeapAdversary(model, eps, sharedness, fast=fast)
        attacked, clean = (F.cross_entropy(model(t), y).item() for t in (adversary(x, y), x))
        gains[adversary.execution.dtype] = attacked - clean
    assert gains[torch.float32] > 0.1  # Noise of that size gains about 0.01.
    assert gains[torch.bfloat16] == pytest.approx(gains[torch.float32], rel=0.15)


def test_images_past_the_cap_are_not_run_again_and_nothing_changes(monkeypatch):
    monkeypatch.setattr(selection, "fast_dtype", lambda device: torch.float32)
    model, _, test = fashion()
    x, y = (tensor[:64] for tensor in test)
    sizes, gradient = [], Network.gradient
    monkeypatch.setattr(
        Network, "gradient", lambda self, x, *rest: sizes.append(len(x)) or gradient(self, x, *rest)
    )
    expected = HeapAdversary(model, 0.05, random_start=False, fast=False)(x, y)
    assert sizes == [64] * 4
    found = HeapAdversary(model, 0.05, random_start=False)(x, y)
    assert sizes[-4] == 64 and 0 < sizes[-1] < 56
    # Rounding may flip a ReLU, or the sign of a tiny gradient, in an image or two.
    assert ((found - expected).abs() > 1e-6).flatten(1).any(1).sum() <= 4
