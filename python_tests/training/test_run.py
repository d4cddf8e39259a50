"""`train` against training loops written out in plain PyTorch."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sat_ext
from sat_ext.data import Augment, Loader
from sat_ext.models.networks import ResNet20
from sat_ext.tasks import Classification
from sat_ext.training.probe import probe
from sat_ext.training.settings import Settings

EXACT = Settings(
    epochs=2, batch_size=16, lr=0.02, schedule="step", milestones=(1,), precision="fp32", fast=False
)


def plain_training(model, data, settings, loss_of):
    weights = [p for p in model.parameters() if p.ndim > 1]
    biases = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": weights, "weight_decay": 5e-4}, {"params": biases, "weight_decay": 0}]
    if settings.optimizer == "adam":
        optimizer = torch.optim.AdamW(groups, settings.lr)
    else:
        optimizer = torch.optim.SGD(groups, settings.lr, momentum=0.9, nesterov=True)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    loader, means = Loader(data.train, 16, augment=Augment(flip=True)), []
    for epoch in range(2):
        losses = []
        for x, y in loader.epoch(epoch):
            optimizer.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        scheduler.step()
        means.append(sum(losses) / len(losses))
    return means


def smoothed(model, x, y):
    return F.cross_entropy(model(x), y, label_smoothing=0.1, ignore_index=255)


def assert_same_run(model, entry, reference, losses):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-3)
    assert [record["loss"] for record in entry["history"]] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("dense", [False, True])
def test_no_defense_is_the_plain_loop(make_data, make_model, optimizer, dense):
    data, model = make_data(dense), nn.Conv2d(3, 3, 3, padding=1) if dense else make_model()
    reference = copy.deepcopy(model)
    settings = replace(EXACT, defense="none", optimizer=optimizer)
    entry = sat_ext.train(model, data, settings)
    losses = plain_training(reference, data, settings, lambda x, y: smoothed(reference, x, y))
    assert_same_run(model, entry, reference, losses)
    x, y = data.test.tensors()
    expected = (reference(x).argmax(1) == y).sum() / (y != 255).sum()
    assert entry["accuracy"] == pytest.approx(expected.item(), abs=2e-3)


def test_free_training_is_shafahis(data, make_model):
    model, reference, eps = make_model(), make_model(), 8 / 255
    settings, delta = replace(EXACT, defense="free"), torch.zeros(3, 8, 8)

    def loss_of(x, y):
        x_adv = (x + delta).clamp(0, 1).requires_grad_()
        (grad,) = torch.autograd.grad(smoothed(reference, x_adv, y), x_adv)
        delta.add_(eps * grad.sum(0).sign()).clamp_(-eps, eps)
        return smoothed(reference, x_adv, y)

    entry = sat_ext.train(model, data, settings)
    assert_same_run(model, entry, reference, plain_training(reference, data, settings, loss_of))


@pytest.mark.parametrize(("defense", "sharedness"), [("shared", 4), ("adversarial", 1)])
def test_heaps_share_a_perturbation_that_raises_the_loss(data, make_model, defense, sharedness):
    model, seen = make_model(), []
    settings = replace(EXACT, defense=defense, sharedness=sharedness, eps=8 / 255, epochs=1)
    model.register_forward_pre_hook(
        lambda m, args: seen.append(args[0].detach().clone()) if m.training else None
    )
    sat_ext.train(model, data, replace(settings, lr=1e-20))
    clean, perturbed = seen[-1].chunk(2)
    *_, (x, y) = Loader(data.train, 16, augment=Augment(flip=True)).epoch(0)
    assert torch.equal(clean, x)
    levels = ((perturbed - clean) * 255).unflatten(0, (-1, sharedness))
    assert levels.abs().max() == pytest.approx(8, abs=1e-3)
    torch.testing.assert_close(levels, levels[:, :1].expand_as(levels), atol=1e-3, rtol=0)
    assert (levels[0] - levels[1]).abs().max() > 1
    assert smoothed(model, perturbed, y) > smoothed(model, clean, y)


def test_defaults_learn_and_leave_the_caller_alone(make_data, make_model, device):
    data, model, told = make_data(count=256), make_model(nn.BatchNorm2d(4)), []
    generator = torch.get_rng_state()
    with torch.no_grad():
        entry = sat_ext.train(model, data, Settings(epochs=6), device=device, progress=told.append)
    assert entry["accuracy"] == 1
    assert torch.equal(torch.get_rng_state(), generator)
    assert not model.training and model[0].weight.is_contiguous()
    assert model[1].num_batches_tracked == 12
    assert [p.record for p in told if p.record] == entry["history"]
    assert (told[0].step, told[-1].step, told[-1].steps) == (0, 12, 12)


def test_the_fixed_pool_saves_a_model_after_each_round(data, make_model, tmp_path):
    settings = Settings("fixed-pool", epochs=4, pool_size=1, pool_epochs=2, pool_passes=1)
    sat_ext.train(make_model(), data, settings, out=tmp_path)
    first, second, last = (
        (tmp_path / folder / "model.safetensors").read_bytes()
        for folder in ("round-1", "round-2", ".")
    )
    assert first != second == last


def test_segmentation_is_refused(make_data):
    with pytest.raises(ValueError, match="classification only"):
        sat_ext.train(torch.nn.Conv2d(3, 3, 1), make_data(dense=True), Settings("fixed-pool"))


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head, self.unused = nn.Conv2d(3, 4, 3), nn.Linear(144, 3), nn.Linear(1, 1)

    def forward(self, x):
        x -= 0.5
        return {"logits": self.head(self.conv(x).relu().view(len(x), -1))}


@pytest.mark.parametrize(("width", "last"), [(4, False), (8, True)])
def test_a_layer_that_would_crash_in_channels_last_is_kept_out_of_it(data, width, last):
    mode = probe(
        ResNet20(3, width=width), *data.train.spread(2).tensors(), 3, "fp32", Classification()
    )
    assert (mode.layout == torch.channels_last) == last


@pytest.mark.parametrize("defense", ["shared", "free"])
def test_a_model_that_views_its_activations_trains(data, defense, device):
    settings = Settings(defense, eps=4 / 255, epochs=6, batch_size=16)
    assert sat_ext.train(Viewing(), data, settings, device=device)["accuracy"] == 1


def test_probe_sees_what_a_layout_or_ddp_would_trip_on(data, make_model):
    x, y = (tensor[:2] for tensor in data.train.tensors())
    plain, viewing = (
        probe(model, x, y, 3, "fp32", Classification()) for model in (make_model(), Viewing())
    )
    assert (plain.layout, viewing.layout) == (torch.channels_last, torch.contiguous_format)
    assert (plain.unused_parameters, viewing.unused_parameters) == (False, True)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), "3 classes, but the model only 2"),
        (nn.Conv2d(1, 3, 8), r"fails on images of \[3, 8, 8\]"),
        (nn.Conv2d(3, 3, 8).half(), "float32"),
        (nn.Flatten(), "needs parameters"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(data, model, message):
    with pytest.raises(ValueError, match=message):
        sat_ext.train(model, data)
