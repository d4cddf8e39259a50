"""Through the public adversary: which path runs, that nothing goes stale, and how strong it is."""

import copy
import gc
import os
import random
import types
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sat_ext import HeapAdversary, SharedAdversarialLoss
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
        self.vector, self.far = torch.ones(1), [[[[[[[1.0]]]]]]]
        self.register_buffer("buffer", torch.ones(1))

    def _apply(self, move):
        self.vector = move(self.vector)
        return super()._apply(move)

    def forward(self, x):
        if not self.traceable and x.shape[-1] == 0:
            return x
        sign = self.sign * self.class_sign * self.signs["a"][0] * self.config.section.sign
        sign = sign * global_sign() * self.array.item() * (self.tensor * 1) * (self.buffer * 1)
        sign = sign * (self.vector * 1) * self.far[0][0][0][0][0][0][0]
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
        slack = 0.03 if adversary.execution.dtype == torch.float32 else 0.1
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
    "plain tensor's data": lambda m, _: m.tensor.data.neg_(),
    "plain vector's data": lambda m, _: m.vector.data.neg_(),
    "far away": lambda m, _: m.far[0][0][0][0][0][0].insert(0, -1.0),
    "a layer of torch": lambda _, patch: patch.setattr(nn.ReLU, "forward", lambda _, x: -x),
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
    # A fused layer would not do what the patched one does.
    unchanged = change == "hook" or (change, path) == ("a layer of torch", "frozen")
    assert adversary.execution.path == ("original" if unchanged else path)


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
        (lambda _: lambda x: x * float(os.getenv("NO_SUCH_GAIN", "1")), "calls os.getenv"),
        (lambda _: lambda x: x * len(Path(__file__).read_bytes()[:1]), "calls pathlib."),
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


@pytest.mark.parametrize(
    "make", [lambda: (n for n in range(9)), lambda: np.empty(2**22), lambda: [0] * 10**6]
)
def test_a_model_that_holds_what_cannot_be_watched_runs_unchanged(make):
    model = Net()
    model.held = make()
    adversary = one_step(model)
    assert_current(adversary, model, *batch())
    assert adversary.execution.path == "original" and "cannot be watched" in str(
        adversary.execution
    )


def test_a_model_may_own_its_criterion(device):
    model = Net().to(device)
    model.criterion, (x, y) = SharedAdversarialLoss(model, EPS, 2), batch(device)
    for _ in range(7):
        model.criterion(x, y).backward()
    execution = model.criterion.execution
    assert (execution.path, execution.graph) == ("frozen", device.type == "cuda")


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


def test_a_model_librarys_setting_is_followed(monkeypatch):
    library = types.ModuleType("timm.settings")
    exec("SIGN = 1.0\ndef signed(x):\n    return x * SIGN", vars(library))
    model = Net()
    model.function = library.signed
    adversary, (x, y) = one_step(model), batch()
    for library.SIGN in (1.0, -1.0):
        assert_current(adversary, model, x, y)
        assert adversary.execution.path == "frozen"


def test_a_change_that_nothing_watches_is_found_by_the_next_check(monkeypatch):
    monkeypatch.setattr(selection, "_CALLS_PER_CHECK", 4)
    model = Net()
    model.function = lambda x: torch.relu(x)
    adversary, (x, y) = one_step(model), batch()
    assert_current(adversary, model, x, y)
    monkeypatch.setattr(torch, "relu", torch.neg)
    assert_current(adversary, model, x, y)


@pytest.mark.cuda
def test_a_default_device_keeps_the_fast_path():
    model = Net().cuda()
    nn.init.constant_(model.norm.weight, 9e-4)  # Random values for it are drawn on the host.
    with torch.device("cuda"):
        adversary, (x, y) = one_step(model), batch("cuda")
        assert_current(adversary, model, x, y)
    assert (adversary.execution.path, adversary.execution.graph) == ("frozen", True)


class Rows(nn.Module):
    """Reads an image row by row."""

    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(24, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.rnn(x.transpose(1, 2).flatten(2))[0].mean(1))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.usefixtures("unoptimised_torchscript")
@pytest.mark.parametrize("how", ["fast", "plain", "hooked", "traced"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_model_is_attacked_under_cudnn(monkeypatch, kind, how):
    monkeypatch.setattr(selection, "fast_dtype", lambda device: torch.float32)
    on_host, (x, y) = Rows(kind).eval(), batch()
    model = copy.deepcopy(on_host).cuda()
    if how == "hooked":
        model.register_forward_hook(lambda *_: None)
    elif how == "traced":
        model = torch.jit.trace(model, x.cuda())
    adversary = one_step(model, fast=how != "plain")
    for _ in range(3):
        expected = one_step(on_host, fast=False)(x, y)
        assert (adversary(x.cuda(), y.cuda()).cpu() != expected).float().mean() < 0.02
        for network in (on_host, model):
            network.rnn.weight_ih_l0.data.neg_()
    assert (adversary.execution.path == "original") == (how != "fast"), adversary.execution
    assert torch.backends.cudnn.enabled
