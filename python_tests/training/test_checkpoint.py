"""Nothing is lost, and nothing is overwritten."""

import json
import math
import resource
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from sat_ext import train
from sat_ext.results import read_results
from sat_ext.training import loop
from sat_ext.training.settings import Settings

SETTINGS = Settings(epochs=4, batch_size=16, lr=0.02, steps=2)


@pytest.fixture(autouse=True)
def _checkpoint_at_every_step(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_TRAINING_PER_SAVING", 0)


@pytest.fixture
def fresh(make_model):
    return lambda: make_model(nn.BatchNorm2d(4), nn.Dropout(0.2))


def at_step(step, action):
    return lambda progress: action() if progress.step == step else None


def interrupt():
    raise KeyboardInterrupt


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


def untimed(entry):
    return [record | {"seconds": None} for record in entry["history"]]


@pytest.mark.parametrize(
    ("options", "stop"),
    [
        ({"defense": "shared"}, 8),
        ({"defense": "shared"}, 6),
        ({"defense": "free"}, 5),
        ({"defense": "warm"}, 5),
        ({"defense": "alternating", "norm": "l2", "eps": 1.5}, 5),
        ({"defense": "none", "optimizer": "adam"}, 7),
        ({"defense": "none", "momentum": 0.0}, 7),
        ({"defense": "fixed-pool", "pool_size": 2, "pool_epochs": 2, "pool_passes": 1}, 5),
        ({"defense": "fictitious-play", "pool_passes": 1}, 8),
    ],
)
def test_resumes_bit_for_bit(data, fresh, tmp_path, options, stop):
    settings, whole, resumed, told = replace(SETTINGS, **options), fresh(), fresh(), []
    expected = train(whole, data, settings)
    with pytest.raises(KeyboardInterrupt):
        train(fresh(), data, settings, out=tmp_path, progress=at_step(stop, interrupt))
    assert len(json.loads((tmp_path / "history.json").read_text())["history"]) == stop // 4
    entry = train(resumed, data, settings, out=tmp_path, progress=told.append)
    assert told[0].step == stop
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert untimed(entry) == untimed(expected)


def test_a_finished_run_is_not_trained_again(data, fresh, tmp_path):
    first, second, told = fresh(), fresh(), []
    train(first, data, SETTINGS, out=tmp_path)
    before = contents(tmp_path)
    train(second, data, SETTINGS, out=tmp_path, progress=told.append)
    assert not told and contents(tmp_path) == before
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), first.state_dict())
    assert read_results(tmp_path)["models"][0]["name"] == tmp_path.name


def test_a_different_run_is_refused(make_data, fresh, tmp_path):
    data, settings = make_data(), replace(SETTINGS, defense="none", epochs=1)
    train(fresh(), data, settings, out=tmp_path)
    before, nudged, relabelled = contents(tmp_path), fresh(), make_data()
    nudged[0].bias.data[0] += 1
    relabelled.train.labels[37] = 0
    for arguments, message in [
        ((fresh(), data, replace(settings, lr=0.5)), "other lr: 0.02, not 0.5"),
        ((nudged, data, settings), "other initial weights"),
        ((fresh(), relabelled, settings), "other training data"),
    ]:
        with pytest.raises(FileExistsError, match=message):
            train(*arguments, out=tmp_path)
    assert contents(tmp_path) == before

    checkpoint = tmp_path / "checkpoint.safetensors"
    checkpoint.write_bytes(before[checkpoint.name][:-9])
    with pytest.raises(ValueError, match="is damaged"):
        train(fresh(), data, settings, out=tmp_path)
    checkpoint.unlink()
    with pytest.raises(FileExistsError, match=r"model\.safetensors of a different run"):
        train(fresh(), data, settings, out=tmp_path)


def test_a_folder_in_use_is_refused(data, fresh, tmp_path):
    second = at_step(1, lambda: train(fresh(), data, SETTINGS, out=tmp_path))
    with pytest.raises(FileExistsError, match="in use"):
        train(fresh(), data, SETTINGS, out=tmp_path, progress=second)


def test_a_write_that_fails_halfway_loses_nothing(data, fresh, tmp_path):
    limits, whole, resumed, told = resource.getrlimit(resource.RLIMIT_FSIZE), fresh(), fresh(), []
    fill = at_step(6, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1])))
    with pytest.raises(OSError, match=r"checkpoint\.safetensors"):
        try:
            train(fresh(), data, SETTINGS, out=tmp_path, progress=fill)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(contents(tmp_path)) == {"checkpoint.safetensors", "history.json", "sat_ext.json"}
    train(resumed, data, SETTINGS, out=tmp_path, progress=told.append)
    train(whole, data, SETTINGS)
    assert told[0].step == 6
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "value"), [("5.weight", math.nan), ("5.weight", 1e30), ("1.running_var", math.inf)]
)
def test_divergence_keeps_the_last_good_checkpoint(data, fresh, tmp_path, name, value):
    model, before = fresh(), {}

    def spoil():
        before.update(contents(tmp_path))
        model.state_dict()[name][0] = value

    with pytest.raises(loop.Diverged, match="diverged in epoch 2"):
        train(model, data, SETTINGS, out=tmp_path, progress=at_step(6, spoil))
    assert contents(tmp_path) == before
