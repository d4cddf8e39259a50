"""The examples learn, and their hand-written attacks are as strong as the library's."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from sat_ext import HeapAdversary
from sat_ext.data import load_data

# Tracing and differentiation are what can go wrong with our ops; generating code is only slow.
OPTIONS = {"raw_ops": {}, "one_line_loss": {}, "amp_and_compile": {"backend": "aot_eager"}}


@pytest.mark.parametrize("name", OPTIONS)
def test_example(device, name):
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / f"{name}.py")
    model = example["train"](25, device, **OPTIONS[name])
    test = torch.utils.data.DataLoader(load_data("fashion-sample").test, 256)
    x, y = (tensor.to(device) for tensor in next(iter(test)))
    assert (model(x).argmax(1) == y).float().mean() > 0.5
    if "attack" not in example:
        return
    eps = example["EPS"]
    attacks = partial(example["attack"], model, **OPTIONS[name]), HeapAdversary(model, eps, 16)
    by_hand, ours = (attack(x, y) for attack in attacks)
    assert (by_hand - x).abs().max() == pytest.approx(eps, abs=1e-6)
    gains = [F.cross_entropy(model(t), y) - F.cross_entropy(model(x), y) for t in (by_hand, ours)]
    assert gains[0].item() == pytest.approx(gains[1].item(), rel=0.2) and gains[0] > 0.05
