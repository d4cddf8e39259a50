"""What it costs to remake a model's weights from the user's, and that they are the current ones."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision import models

from sat_ext.accelerator.check import without_tf32
from sat_ext.accelerator.copies import private_copy
from sat_ext.accelerator.networks import Autocast, Frozen
from sat_ext.models import Normalize, ResNet20

MODELS = {
    "ResNet-50": models.resnet50,
    "ResNet20": ResNet20,
    "DenseNet-121, a pre-activation network": models.densenet121,
    "AlexNet, with Linear layers": models.alexnet,
}


def same(output):
    return output


@pytest.mark.parametrize("name", MODELS)
def test_refolding_takes_at_most_three_launches_and_its_memory_is_freed(gpu, name):
    with torch.device("meta"):
        model = MODELS[name]()
    model = nn.Sequential(Normalize([0.5] * 3, [0.2] * 3), model).eval()
    with gpu.dry():
        model, x = model.to_empty(device="cuda"), torch.empty(1, 3, 64, 64, device="cuda")
        frozen = Frozen(private_copy(model), same, x)
        for network in (frozen, Autocast(private_copy(model), same, torch.channels_last)):
            network.dtype, idle = torch.float16, torch.cuda.memory_allocated()
            with gpu.counting() as counts, network.ready():
                held = torch.cuda.memory_allocated() - idle
            assert 1 <= counts.launches <= 3 and counts.waits == counts.uploads == 0
            assert torch.cuda.memory_allocated() - idle < held / 20


class Rescaled(nn.Module):
    """Every kind of affine step, before a convolution with a bias."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(3) + 1)
        self.register_buffer("table", torch.rand(3, 2) + 1)
        self.register_buffer("levels", torch.tensor(3))
        self.conv = nn.Conv2d(3, 8, 3, padding=1)

    def forward(self, x):
        x = 1 - 2 * x.float() * self.gain.view(1, 3, 1, 1).to(x.dtype)
        return self.conv((self.levels + x).div(self.table[:, 1, None, None]).sub(0.25))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_every_call_reads_the_current_weights(device, layout):
    shortcut = nn.Sequential(nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4))
    model = nn.Sequential(
        *(Rescaled(), models.resnet.BasicBlock(8, 4, downsample=shortcut)),
        *(nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)),
    )
    model, x = model.to(device, memory_format=layout).eval(), torch.rand(2, 3, 4, 4, device=device)
    network = Frozen(private_copy(model), same, x)
    assert network.sums_heaps
    for _ in range(2):
        for tensor in model.state_dict().values():
            tensor += (torch.rand(tensor.shape) * 0.1).to(tensor)
        with without_tf32(), network.ready():
            assert_close(network.output(x), model(x), rtol=1e-4, atol=1e-4)
