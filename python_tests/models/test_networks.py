import pytest
import torch
from torch import nn
from torchvision.models import resnet

from sat_ext.models import ResNet20, load_model, wide_resnet50_2


def test_resnet20_is_torchvisions_resnet_cut_down():
    oracle = resnet.ResNet(resnet.BasicBlock, [3, 3, 3, 1])
    oracle.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    oracle.maxpool = oracle.layer4 = nn.Identity()
    oracle.fc = nn.Linear(256, 10)
    network = ResNet20()
    network.load_state_dict(oracle.state_dict())
    x = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(network(x), oracle(x))


def test_wrn50_2_has_the_published_size():
    with torch.device("meta"):
        parameters = sum(p.numel() for p in wide_resnet50_2().parameters())
    assert parameters == resnet.Wide_ResNet50_2_Weights.DEFAULT.meta["num_params"]


@pytest.mark.parametrize(
    ("spec", "channels", "dense"),
    [
        ("resnet20:4", 3, False),
        ("wrn50-2:2", 1, False),
        ("small-cnn", 1, False),
        ("fcn8s:2", 3, True),
        ("small-fcn", 1, True),
    ],
)
def test_a_traced_network_takes_any_size_and_uses_every_weight(spec, channels, dense):
    model, _ = load_model(spec, classes=5, channels=channels)
    traced = torch.fx.symbolic_trace(model)
    for size in ((28, 28), (37, 50)):
        x = torch.rand(2, channels, *size)
        logits = traced(x)
        assert logits.shape == ((2, 5, *size) if dense else (2, 5))
        assert torch.equal(logits, model(x))
    logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
