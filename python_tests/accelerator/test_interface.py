"""What attacks rely on: any kind of output, and an accelerator that can be copied and saved."""

import copy
import io

import pytest
import torch
from torch import nn

from sat_ext.accelerator import Accelerator, selection


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.score = nn.Linear(4, 1)

    def forward(self, x):
        features = self.body(x)
        return features, self.score(features.mean((2, 3)))[:, 0]


def read(raw):
    if raw[0].shape[1] != 4:  # A tracer could not follow this.
        raise ValueError("four channels are needed")
    return {"maps": [raw[0]], "score": raw[1], "best": raw[0].argmax(1), "absent": None}


def objective(output, weight):
    loss = output["score"].float() + output["maps"][0].float().square().mean((1, 2, 3))
    return loss, weight


def gradient(network, x, weight):
    return network.gradient(x, (weight,), objective)[:1]


def expected_gradient(model, x, weight):
    leaf = x.clone().requires_grad_()
    loss, _ = objective(read(model(leaf)), weight)
    return torch.autograd.grad(loss, leaf, weight)[0]


@pytest.fixture(autouse=True)
def _float32(monkeypatch):
    monkeypatch.setattr(selection, "fast_dtype", lambda device: torch.float32)


@pytest.mark.parametrize("fast", [True, False])
def test_an_output_is_any_nest_of_tensors(device, fast):
    model, x = Heads().to(device).eval(), torch.rand(5, 3, 6, 6, device=device)
    weight = torch.tensor([0.0, 1, 0, -2, 0], device=device)
    accelerator = Accelerator(model, fast, read)
    for _ in range(3):
        (found,) = accelerator.run(gradient, x, weight)
        torch.testing.assert_close(found, expected_gradient(model, x, weight), atol=1e-4, rtol=1e-2)
    assert accelerator.execution.path == ("frozen" if fast else "original")
    with accelerator.ready(x) as network:
        network.chunk_elements = 2 * x[0].numel()
        output = network.output(x)
    assert output["absent"] is None and output["best"].shape == (5, 4, 4)
    torch.testing.assert_close(output["score"], model(x)[1], atol=1e-3, rtol=1e-2)


def test_an_error_of_the_reader_reaches_the_user():
    accelerator = Accelerator(nn.Conv2d(3, 2, 1), True, lambda raw: read([raw]))
    with pytest.raises(ValueError, match="four channels"):
        accelerator.run(gradient, torch.rand(2, 3, 4, 4), torch.ones(2))


def saved_and_loaded(owner):
    torch.save(owner, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, saved_and_loaded])
def test_a_copy_attacks_the_copied_model(device, copied):
    model = Heads().to(device).eval()
    model.accelerator = Accelerator(model, True, read)
    x, weight = torch.rand(2, 3, 6, 6, device=device), torch.ones(2, device=device)
    for _ in range(3):
        model.accelerator.run(gradient, x, weight)
    assert model.accelerator.execution.path == "frozen"
    twin = copied(model)
    twin.score.weight.data.neg_()
    for owner in (twin, model):
        (found,) = owner.accelerator.run(gradient, x, weight)
        torch.testing.assert_close(found, expected_gradient(owner, x, weight), atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("fast", [True, False])
def test_a_prepared_accelerator_never_waits(gpu, fast):
    accelerator = Accelerator(Heads().cuda(), fast, read)
    x, weight = torch.rand(2, 3, 6, 6).cuda(), torch.ones(2).cuda()
    for _ in range(2):
        accelerator.run(gradient, x, weight)
    with gpu.counting() as counts:
        accelerator.run(gradient, x, weight)
        accelerator.run(gradient, x, weight, graph=False)
        with accelerator.ready(x) as network:
            network.output(x)
    assert (counts.waits, counts.replays) == (0, int(fast))
