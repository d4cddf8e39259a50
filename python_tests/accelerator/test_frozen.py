"""Awkward models get the right gradient, on the fastest path that can give it."""

from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision import models, transforms
from torchvision.transforms import v2

from sat_ext.accelerator import selection
from sat_ext.accelerator.check import without_tf32
from sat_ext.accelerator.frozen import FrozenLayer
from sat_ext.accelerator.selection import Selection
from sat_ext.runtime.model import evaluating
from sat_ext.tasks.logits import logits_of


@pytest.fixture(autouse=True)
def _exact_arithmetic(monkeypatch):
    monkeypatch.setattr(selection, "fast_dtype", lambda device: torch.float32)
    with without_tf32():
        yield


class Net(nn.Module):
    """`body(self, x)` with a few layers to hand, then pooling and a linear head."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        self.stem, self.a, self.b = (nn.Conv2d(c, 8, 3, padding=1) for c in (3, 8, 8))
        self.norm, self.relu, self.head = nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Linear(32, 5)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1))
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        features = F.adaptive_avg_pool2d(self.body(self, x), 2)
        return self.head(features.view(features.size(0), -1))


def trained(model):
    """As after training: no BatchNorm is the identity."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (*module.parameters(), module.running_mean):
                if tensor is not None:
                    nn.init.normal_(tensor, 0.3, 0.6)
            if module.running_var is not None:
                module.running_var.uniform_(0.5, 2)
    return model.eval()


def assert_right(chooser, x, sharedness=1, live=slice(None)):
    """Compares with autograd on the model itself, and returns the network that ran."""
    network, error = compare(chooser, x, sharedness, live)
    assert error < 0.2
    if error > 2e-3:  # Rounding flips a ReLU in a rare batch; a wrong rewrite fails on all.
        assert compare(chooser, 1 - x, sharedness, live)[1] <= 2e-3
    return network


def compare(chooser, x, sharedness, live):
    leaf = x.clone().requires_grad_()
    logits = logits_of(chooser.model(leaf.clone()))
    direction = torch.zeros_like(logits)
    direction[live] = torch.randn_like(logits)[live]
    (expected,) = torch.autograd.grad(logits, leaf, direction)
    with evaluating(chooser.model, x.device):
        network = chooser.network(x)
        with network.ready():
            grad, group = network.gradient(x, (direction,), lambda *both: both, sharedness)
            assert_close(network.output(x), logits, rtol=1e-3, atol=1e-4)
    expected = torch.stack([heap.sum(0) for heap in expected.split(group)])
    return network, (grad - expected).norm() / expected.norm()


def chooser_for(model, device="cpu"):
    return Selection(trained(model).to(device), True, logits_of)


def images(count=6, height=12, width=10, device="cpu"):
    return torch.rand(count, 3, height, width, device=device)


def block(m, x):
    x = m.relu(m.stem(x))
    out = m.norm(m.b(m.relu(m.a(x))))
    out += x
    return m.relu(out)


def changed_under_another_name(m, x):
    x = alias = m.stem(x)
    x += 0.5
    x *= m.gain + 1
    return m.a(x) + alias


def relu_as_a_statement(m, x):
    x = m.stem(x)
    m.relu(x)
    return m.a(x) + x


def residual_changed_in_place(m, x):
    x = m.stem(x)
    return m.relu(x.add_(m.a(x.sigmoid())))


def input_changed_in_place(m, x):
    x -= m.mean
    x.div_(0.25)
    return m.stem(x)


def changed_through_a_view(m, x):
    x = m.stem(x)
    x[:, :4].mul_(1.01)
    return x


def three_readers(m, x):
    x = m.stem(x).relu()
    return m.a(x) * m.b(x) + x


def patches_as_rows(m, x):
    rows = m.a(m.stem(torch.cat([x.flip(-1), x])).relu())
    return rows.unflatten(0, (2, -1)).sum(0)


def faint_branch_without_gradients(m, x):
    x = m.stem(x)
    with torch.no_grad():
        side = m.a(x)
    return x + 0.01 * side


class Steeper(torch.autograd.Function):
    """The identity, with a gradient that differs by less than the check's tolerance."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 1.01 * grad


def with_stem(**options):
    return Net(lambda m, x: m.relu(m.norm(m.stem(x))), stem=nn.Conv2d(3, 8, **options))


def with_conv(**options):
    return Net(lambda m, x: m.norm(m.a(m.stem(x))).relu(), a=nn.Conv2d(8, 8, **options))


def with_pool(*arguments, **options):
    return Net(lambda m, x: m.pool(m.stem(x).relu()), pool=nn.MaxPool2d(*arguments, **options))


def returning(wrap):
    class Wrapped(Net):
        def forward(self, x):
            return wrap(super().forward(x))

    return Wrapped(block)


FROZEN = {
    "residual block": lambda: Net(block),
    "two branches": lambda: Net(lambda m, x: (m.norm(m.a(y := m.stem(x))) + m.b(y)).relu()),
    "sum with itself": lambda: Net(lambda m, x: (y := m.a(m.stem(x))) + y),
    "weighted sum": lambda: Net(lambda m, x: torch.add(m.a(y := m.stem(x)), y, alpha=2)),
    "pre-activation": lambda: Net(lambda m, x: m.a(m.relu(m.norm(y := m.stem(x)))) + y),
    "three readers": lambda: Net(three_readers),
    "reused layers": lambda: Net(lambda m, x: m.norm(m.a(m.relu(m.norm(m.a(m.stem(x))))))),
    "weights read directly": lambda: Net(lambda m, x: F.conv2d(m.a(m.stem(x)), m.a.weight)),
    "changed under another name": lambda: Net(changed_under_another_name),
    "relu as a statement": lambda: Net(relu_as_a_statement),
    "residual changed in place": lambda: Net(residual_changed_in_place),
    "input changed in place": lambda: Net(input_changed_in_place),
    "input read twice": lambda: Net(lambda m, x: m.stem(x) + x.mean(1, keepdim=True)),
    "input squared": lambda: Net(lambda m, x: m.stem(x * x)),
    "input as divisor": lambda: Net(lambda m, x: m.stem(1 / (x + 1))),
    "input scaled by its size": lambda: Net(lambda m, x: m.stem(x * (8 / x.shape[-1]))),
    "branches on channels": lambda: Net(lambda m, x: block(m, x if x.shape[1] == 3 else -x)),
    "resized to the input": lambda: Net(lambda m, x: F.interpolate(m.stem(x), x.shape[-2:])),
    "patches as rows": lambda: Net(patches_as_rows),
    "Normalize": lambda: nn.Sequential(transforms.Normalize([0.4] * 3, [1, 2, 3]), Net(block)),
    "v2.Normalize": lambda: nn.Sequential(v2.Normalize([0.4], [0.2]), Net(block)),
    "strided stem": lambda: with_stem(kernel_size=(4, 2), stride=3, padding=(2, 0), bias=False),
    "grouped": lambda: with_conv(kernel_size=3, groups=2, stride=2),
    "depthwise": lambda: with_conv(kernel_size=3, groups=8, padding=1),
    "strided depthwise": lambda: with_conv(kernel_size=(2, 3), groups=8, stride=(3, 2), padding=1),
    "dilated": lambda: with_conv(kernel_size=3, dilation=(2, 3), padding=2, stride=(2, 1)),
    "even kernel": lambda: with_conv(kernel_size=2, padding=3),
    "reflected padding": lambda: with_conv(kernel_size=3, padding=1, padding_mode="reflect"),
    "padding by name": lambda: with_conv(kernel_size=3, padding="same"),
    "norm without weights": lambda: Net(block, norm=nn.BatchNorm2d(8, affine=False)),
    "overlapping pool": lambda: with_pool(3, 2, 1, ceil_mode=True),
    "dilated pool": lambda: with_pool(2, dilation=2),
    "functional pool": lambda: Net(lambda m, x: F.max_pool2d(F.relu(m.a(m.stem(x))), (2, 3))),
    "dict": lambda: returning(lambda y: OrderedDict(aux=-y, out=y)),
    "tuple": lambda: returning(lambda y: (y, y.sum())),
    "dense output": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)),
    "torchvision's ResNet": lambda: models.ResNet(models.resnet.BasicBlock, [1] * 4, 5),
}
UNTRACEABLE = {
    "branches on a size": lambda: Net(lambda m, x: block(m, x if x.shape[-1] > 8 else -x)),
    "changed through a view": lambda: Net(changed_through_a_view),
    "no_grad": lambda: Net(faint_branch_without_gradients),
    "custom function": lambda: Net(lambda m, x: Steeper.apply(m.stem(x))),
    "object with logits": lambda: returning(lambda y: SimpleNamespace(logits=y)),
}


@pytest.mark.parametrize("name", [*FROZEN, *UNTRACEABLE])
def test_gradient_is_the_models_own(device, name):
    chooser = chooser_for((FROZEN | UNTRACEABLE)[name](), device)
    network = assert_right(chooser, images(device=device), sharedness=4)
    assert network.path == ("frozen" if name in FROZEN else "autocast"), chooser.reasons
    # Another size, with few images under the loss's cap, needs no new trace.
    assert assert_right(chooser, images(5, 9, 14, device), live=slice(1, 3)) is network


def test_each_pattern_becomes_one_layer():
    model = nn.Sequential(
        transforms.Normalize([0.5], [0.5]),
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout()),
        *(nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 4, 1), nn.Identity(), nn.BatchNorm2d(4)),
    )
    traced = assert_right(chooser_for(model), images()).module
    calls = [node for node in traced.graph.nodes if node.op.startswith("call")]
    kinds = [type(traced.get_submodule(node.target)).__name__ for node in calls]
    assert kinds == ["Stem", "NormRelu", "FusedConv"]


@pytest.mark.parametrize(("sharedness", "chunk"), [(4, 9), (4, 3), (6, 4), (7, 5), (64, 4), (2, 1)])
def test_heaps_are_summed_in_chunks_of_any_size(device, sharedness, chunk):
    chooser, x = chooser_for(Net(block), device), images(11, device=device)
    network = assert_right(chooser, x)
    network.chunk_elements = chunk * x[0].numel()
    assert network.sums_heaps and assert_right(chooser, x, sharedness) is network


@pytest.mark.parametrize("pooled_side", ["convolution", "residual"])
def test_a_residual_that_broadcasts_at_another_size(device, pooled_side):
    def body(m, x):
        x = m.stem(x)
        pooled = x.mean((2, 3), keepdim=True)
        y = (m.a(pooled) + x if pooled_side == "convolution" else m.a(x) + pooled).relu()
        return m.b(y) * y

    chooser = chooser_for(Net(body), device)
    network = assert_right(chooser, images(4, 1, 1, device))
    assert network.path == "frozen" and assert_right(chooser, images(device=device)) is network


@pytest.mark.parametrize(
    ("branch", "path"),
    [
        (lambda m, x: m.a(x).relu(), "frozen"),
        (lambda m, x: m.a(x) if torch.is_tensor(x) else x, "original"),  # Tracing gets it wrong.
        (lambda m, x: m.a(x) - m.a(x).mean(0), "original"),  # Chunks would get it wrong.
    ],
)
def test_a_branch_that_starts_at_zero_is_right_once_it_comes_alive(branch, path):
    model = Net(lambda m, x: (y := m.stem(x)) + m.gain * branch(m, y))
    nn.init.zeros_(model.gain)
    chooser = chooser_for(model)
    assert assert_right(chooser, images()).path == path
    assert model.gain == 0
    nn.init.ones_(model.gain)
    assert_right(chooser, images())


def test_plain_convolutions_serve_without_the_libraries(device, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert assert_right(chooser_for(Net(block), device), images(device=device)).path == "frozen"


def test_folded_weights_are_not_kept_between_calls():
    network = assert_right(chooser_for(Net(block)), images())
    layers = [layer for layer in network.module.children() if isinstance(layer, FrozenLayer)]
    assert layers and not any(hasattr(layer, "kernel") for layer in layers)
    assert network.module.model.head.weight.dtype == torch.float32
