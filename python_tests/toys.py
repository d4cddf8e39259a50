"""Small models and data whose right answers are known."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

from sat_ext.data import fashion_sample
from sat_ext.models import SmallCNN


def convnet(channels=3, classes=5, dense=False):
    head = (
        [nn.Conv2d(8, classes, 1)]
        if dense
        else [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, classes)]
    )
    body = [nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(*body, *head).eval()


def batch(count=6, channels=3, classes=5, dense=False, device="cpu"):
    x = torch.rand(count, channels, 8, 8, device=device)
    return x, torch.randint(classes, (count, 8, 8) if dense else (count,), device=device)


class Then(nn.Module):
    """`after(model(before(x)))`"""

    def __init__(self, model, after=lambda z: z, before=lambda x: x):
        super().__init__()
        self.model, self.after, self.before = model, after, before

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def halfspace(count=400):
    """A linear model, two splits all of class 0, and each test image's distance to the boundary.

    No pixel gets clipped, so `eps * sign(w)` is the best perturbation of every image at once.
    """
    linear = nn.Linear(16, 2)
    with torch.no_grad():
        linear.weight[0], linear.bias[0] = 0, 0
        w = linear.weight[1].uniform_(0.5, 1).mul_(torch.randn(16).sign())
        linear.bias[1] = -0.5 * w.sum() - 0.1 * w.abs().sum()
        x, y = 0.4 + 0.2 * torch.rand(2 * count, 1, 4, 4), torch.zeros(2 * count, dtype=torch.long)
        model = nn.Sequential(nn.Flatten(), linear).eval()
        distances = -model(x[count:])[:, 1] / w.abs().sum()
    return model, (x[:count], y[:count]), (x[count:], y[count:]), distances


@cache
def fashion():
    """A briefly trained classifier, with data to fit on and data to score on. Do not change it.

    It learns in fp64, so that every CPU and any number of threads arrive at the same weights.
    """
    data = fashion_sample()
    x, y = data.train.tensors()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = SmallCNN(width=8).double()
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.reset_parameters()  # Drawn in fp32, their last bits could differ.
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows].double()), y[rows]).backward()
            optimizer.step()
    test = data.test.subset(torch.arange(0, 2000, 5))
    return model.float().eval(), (x[::5], y[::5]), test.tensors()


def quantised(model, x, kind="static"):
    """`model` in 8-bit integers, calibrated on `x`: all layers, or if dynamic the linear ones."""
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    if kind == "dynamic":
        return quantization.quantize_dynamic(model, {nn.Linear})
    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = quantize_fx.prepare_fx(model, mapping, (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)
