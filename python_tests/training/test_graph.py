"""A run with the whole-step CUDA graph is the run without it, and a replayed step is cheap."""

import gc

import pytest
import torch
from torch import nn

import sat_ext
from sat_ext.accelerator import capture
from sat_ext.registry import DEFENSES
from sat_ext.training import load_for_training
from sat_ext.training.run import prepare_step
from sat_ext.training.settings import Settings

pytestmark = pytest.mark.cuda


def prepared(model, data, **options):
    if "pool" in (defense := options.get("defense", "")) or "play" in defense:
        options |= {"pool_size": 2, "pool_images": 8, "pool_passes": 1, "pool_epochs": 2}
    settings = Settings(batch_size=16, epochs=1, **options)
    settings = settings.resolved(dense=False, trained=False, shift=1, flip=True)
    step, loader = prepare_step(model.cuda(), data, settings, torch.device("cuda", 0))
    step.criterion.start_epoch(0)
    return step, [*loader.epoch(0), *loader.epoch(1)]


@pytest.mark.parametrize(
    ("defense", "optimizer"), [*((name, "sgd") for name in DEFENSES), ("shared", "adam")]
)
def test_the_graph_takes_the_steps_of_eager_code(data, make_model, monkeypatch, defense, optimizer):
    results = []
    for replayed in (True, False):
        monkeypatch.setattr(
            capture, "_can_capture", capture._can_capture if replayed else lambda _: False
        )
        model = make_model(nn.BatchNorm2d(4), nn.Dropout(0.1))
        step, batches = prepared(
            model, data, defense=defense, optimizer=optimizer, precision="fp32"
        )
        losses = []
        for index, (x, y) in enumerate(batches[:6]):
            torch.manual_seed(index)
            losses.append(step(x, y, 0.01 * (index % 3)))
        assert step.execution.graph == replayed, step.execution
        results.append((losses, step.state()))
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-2)


@pytest.mark.parametrize("defense", DEFENSES)
def test_a_replayed_step_never_waits_and_launches_little(gpu, data, make_model, defense):
    step, batches = prepared(make_model(nn.BatchNorm2d(4), nn.Dropout(0.1)), data, defense=defense)
    for x, y in batches[:3]:
        step(x, y, 0.01)
    with gpu.counting() as counts:
        step(*batches[3], 0.01)
    assert (counts.replays, counts.captures, counts.waits) == (1, 0, 0), step.execution
    assert counts.launches <= 15


class Tempered(nn.Module):
    temperature = 1.0

    def forward(self, x):
        return x / self.temperature


def test_a_progress_callback_may_change_the_model(data, make_model, monkeypatch):
    losses = []
    for graphs in (True, False):
        monkeypatch.setattr(
            capture, "_can_capture", capture._can_capture if graphs else lambda _: False
        )
        model = make_model(layer := Tempered())

        def cool(progress, layer=layer):
            layer.temperature = 3.0**progress.epoch

        settings = Settings("none", epochs=3, batch_size=8, precision="fp32")
        entry = sat_ext.train(model, data, settings, device="cuda", progress=cool)
        losses.append([record["loss"] for record in entry["history"]])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_step_says_why_it_is_not_replayed(data, make_model):
    model, calls = make_model(), []
    step, batches = prepared(model, data, defense="none", precision="fp32")
    for x, y in batches[:4]:
        step(x, y, 0.01)
    assert str(step.execution) == "original model in float32, as a CUDA graph"
    model[0].register_forward_hook(lambda *_: calls.append(1))
    for x, y in batches[4:]:
        step(x, y, 0.01)
    assert str(step.execution) == "original model in float32 (not captured: the model has hooks)"
    assert len(calls) == 4


def test_a_step_names_the_layer_that_waits_for_the_device(data, make_model):
    model = make_model(nn.BatchNorm2d(4, momentum=None))  # It reads its count of batches.
    step, batches = prepared(model, data, defense="none")
    for x, y in batches[:3]:
        step(x, y, 0.01)
    assert "not captured: in _BatchNorm.forward" in str(step.execution)
    assert model[1].num_batches_tracked == 3


@pytest.mark.parametrize("defense", DEFENSES)
def test_a_default_device_changes_nothing(data, make_model, defense):
    pools = {"pool_size": 1, "pool_images": 8, "pool_passes": 1, "pool_epochs": 1}
    options = pools if "pool" in defense or "play" in defense else {}
    settings, weights = Settings(defense=defense, batch_size=16, epochs=1, **options), []
    for default in ("cpu", "cuda"):
        model = make_model()
        with torch.device(default):
            assert "as a CUDA graph" in sat_ext.train(model.cuda(), data, settings)["execution"]
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_fresh_weights_follow_the_seed_on_any_default_device():
    expected = load_for_training("fashion-sample", "small-cnn:8")[0].cuda()
    with torch.device("cuda"):
        found = load_for_training("fashion-sample", "small-cnn:8")[0]
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_batch_that_does_not_fit_leaves_the_card_free(gpu, data, make_model):
    class Greedy(nn.Module):
        def forward(self, x):
            kept = [x.new_empty(2**22, dtype=torch.uint8) for _ in range(len(x))]
            return x + kept[0][0].zero_()

    model = make_model(Greedy()).cuda()
    with gpu.free_memory(120 * 2**20), pytest.raises(torch.OutOfMemoryError) as caught:
        sat_ext.train(model, data, Settings(defense="none", batch_size=64, epochs=1))
    held = torch.cuda.memory_allocated()
    assert "batch_size" in caught.value.__notes__[0] and model[0].weight.is_contiguous()
    del caught
    gc.collect()
    assert held - torch.cuda.memory_allocated() < 2**22
