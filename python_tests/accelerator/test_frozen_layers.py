"""The frozen model's layers in every precision, and when cuDNN refuses to fuse one."""

import pytest
import torch
from torch import nn
from torchvision import models

from sat_ext import HeapAdversary
from sat_ext.accelerator.check import without_tf32
from sat_ext.accelerator.copies import private_copy
from sat_ext.accelerator.frozen import Pass
from sat_ext.accelerator.networks import Frozen


@pytest.fixture(autouse=True)
def _exact_arithmetic():
    with without_tf32():
        yield


def frozen(model, x, dtype=torch.float32):
    network = Frozen(private_copy(model), lambda output: output, x)
    network.dtype = dtype
    return network


def error_of(network, model, x, direction, sharedness=1):
    """The relative error of the network's input gradient, against autograd on the model."""
    leaf = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(model(leaf), leaf, direction)
    with network.ready():
        grad, group = network.gradient(x, (direction,), lambda *both: both, sharedness)
    expected = torch.stack([heap.sum(0) for heap in expected.split(group)])
    return ((grad - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 0.1), (torch.bfloat16, 0.3)], ids=str)
def test_every_kind_of_layer_runs_in_half_precision(device, dtype, limit):
    model = models.ResNet(models.resnet.BasicBlock, [1] * 4, 5)
    model.layer3 = nn.Sequential(nn.BatchNorm2d(128), nn.ReLU(), nn.Conv2d(128, 16, 1))
    model.layer4, model.fc = nn.Identity(), nn.Linear(16, 5)
    model, x = model.to(device).eval(), torch.rand(4, 3, 16, 16, device=device)
    direction = torch.randn(4, 5, device=device)
    assert 0 < error_of(frozen(model, x, dtype), model, x, direction, sharedness=2) < limit


def test_a_heap_whose_sum_overflows_float16_has_its_gradient(device):
    model = nn.Sequential(nn.Conv2d(3, 8, 1)).to(device).eval()
    x = torch.rand(64, 3, 2, 2, device=device)
    direction = torch.full((64, 8, 2, 2), 4096.0, device=device)
    assert error_of(frozen(model, x, torch.float16), model, x, direction, sharedness=64) < 0.01


NO_ENGINE = "GET was unable to find an engine to execute this computation"


def refuse(monkeypatch, function, when, error=None):
    """Makes one of cuDNN's fused calls fail for some inputs. Returns whether each call failed."""
    real, failures = getattr(torch, function), []

    def call(x, *rest):
        failures.append(when(x))
        if failures[-1]:
            raise error or RuntimeError(NO_ENGINE)
        return real(x, *rest)

    monkeypatch.setattr(torch, function, call)
    return failures


def small_resnet():
    """A model whose convolutions `0`, `2.conv1` and `2.conv2` can be fused, with some data."""
    block = models.resnet.BasicBlock(8, 8)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), block, *head).cuda().eval()
    return model, torch.rand(4, 3, 8, 8).cuda(), torch.randn(4, 5).cuda()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("function", "channels", "name", "calls"),
    [
        ("cudnn_convolution_relu", 3, "0", [True, False, False]),
        ("cudnn_convolution_add_relu", 8, "2.conv2", [True]),
    ],
)
def test_a_refused_layer_falls_back_alone_and_is_not_tried_again(
    monkeypatch, function, channels, name, calls
):
    model, x, direction = small_resnet()
    network = frozen(model, x)
    failures = refuse(monkeypatch, function, lambda x: x.shape[1] == channels)
    for _ in range(2):
        assert error_of(network, model, x, direction) < 1e-4
    assert failures == calls
    assert list(network.reasons) == [f"cuDNN cannot fuse {name}: {NO_ENGINE}"]
    network.dtype = torch.float16
    assert not network.reasons


@pytest.mark.cuda
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ],
)
def test_running_out_of_memory_is_no_refusal(monkeypatch, error):
    model, x, _ = small_resnet()
    network = frozen(model, x)
    failures = refuse(monkeypatch, "cudnn_convolution_add_relu", lambda x: len(x) > 2, error)
    with network.ready():
        with pytest.raises(torch.OutOfMemoryError, match=str(error)):
            network.module(x, Pass(4, x))
        network.module(x[:2], Pass(2, x[:2]))
    assert failures == [True, False] and not network.reasons


@pytest.mark.parametrize(
    "refuses",
    [lambda x: x.dtype != torch.float32, lambda x: len(x) > 2],
    ids=["at the check of half precision", "while a graph warms up"],
)
def test_an_attack_goes_on_as_a_graph_and_names_the_refused_layer(gpu, refuses):
    model, x, _ = small_resnet()
    y = torch.arange(4).cuda()

    def attack():
        torch.manual_seed(0)
        adversary = HeapAdversary(model, eps=0.1, sharedness=2)
        return [adversary(x, y) for _ in range(3)][-1], adversary.execution

    expected, usual = attack()
    with gpu.missing_engines(lambda op, x, _: op.endswith("add_relu") and refuses(x)):
        found, execution = attack()
    assert (execution.path, execution.dtype, execution.graph) == ("frozen", usual.dtype, True)
    (reason,) = set(execution.reasons) - set(usual.reasons)
    assert reason.startswith("cuDNN cannot fuse 2.conv2: ")
    assert (found - expected).abs().mean() < 0.1 * (expected - x).abs().mean()
