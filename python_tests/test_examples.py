"""The examples learn, and their hand-written attacks are as strong as the library's."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from sat_ext import HeapAdversary
from sat_ext.data import load_data

# Tracing and differentiation are what can go wrong with our ops; generating code is only slow.
OPTIONS = {"raw_ops": {}, "one_line_loss": {}, "amp_and_compile": {"backend": "aot_eager"}}


def load(name):
    return runpy.run_path(Path(__file__).parents[1] / "examples" / f"{name}.py")


def held_out(device):
    test = torch.utils.data.DataLoader(load_data("fashion-sample").test, 256)
    return (tensor.to(device) for tensor in next(iter(test)))


@pytest.mark.parametrize("name", OPTIONS)
def test_example(device, name):
    example = load(name)
    model = example["train"](25, device, **OPTIONS[name])
    x, y = held_out(device)
    assert (model(x).argmax(1) == y).float().mean() > 0.5
    if "attack" not in example:
        return
    eps = example["EPS"]
    attacks = partial(example["attack"], model, **OPTIONS[name]), HeapAdversary(model, eps, 16)
    by_hand, ours = (attack(x, y) for attack in attacks)
    assert (by_hand - x).abs().max().item() == pytest.approx(eps, abs=1e-6)
    gains = [F.cross_entropy(model(t), y) - F.cross_entropy(model(x), y) for t in (by_hand, ours)]
    assert gains[0].item() == pytest.approx(gains[1].item(), rel=0.2) and gains[0] > 0.05


@pytest.mark.parametrize(
    ("name", "needs", "checkpoint"),
    [
        ("lightning_module", ["lightning"], "*.ckpt"),
        ("hugging_face_trainer", ["transformers", "accelerate"], "checkpoint-*"),
    ],
)
def test_a_framework_trains_saves_and_resumes_a_criterion(tmp_path, name, needs, checkpoint):
    for package in needs:
        pytest.importorskip(package)
    train, epoch = load(name)["train"], -(-len(load_data("fashion-sample").train) // 64)
    module, (x, y) = train(epoch, out=str(tmp_path)), held_out("cpu")
    output = module(x)
    assert (getattr(output, "logits", output).argmax(1) == y).float().mean() > 0.5

    (path,) = tmp_path.rglob(checkpoint)
    saved = load_file(path / "model.safetensors") if path.is_dir() else torch.load(path)
    saved = saved.get("state_dict", saved)
    own = {key for key in saved if not key.startswith("model.")}
    assert own == {"criterion.pool", "criterion.momentum"}
    resumed = train(epoch + 1, out=str(tmp_path / "more"), resume=str(path))
    # One more step moves three rows of the pool, and the others come from the checkpoint.
    moved = (resumed.criterion.momentum != saved["criterion.momentum"]).flatten(1).any(1)
    assert moved.sum() == 3 and saved["criterion.pool"].flatten(1).any(1).all()
