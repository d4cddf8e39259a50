import errno
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sat_ext.models import SmallCNN, describe_model, load_model, save_model
from sat_ext.models.checkpoints import strip_wrappers

X = torch.rand(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": prefixed("module.", state)},
        lambda state: {"model": prefixed("_orig_mod.module.", state), "optimizer": {}},
        lambda state: {"state_dict": prefixed("model.", state)},
        lambda state: {k.replace("fc.", "fc._orig_mod."): v for k, v in state.items()},
        lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
    ],
)
def test_checkpoints_as_people_save_them(tmp_path, pack):
    network = SmallCNN(classes=7, channels=3).eval()
    torch.save(pack(network.state_dict()), tmp_path / "weights.pt")
    model, description = load_model("small-cnn", tmp_path / "weights.pt", mean=[0.5], std=[0.2])
    torch.testing.assert_close(model(X), network((X - 0.5) / 0.2))
    assert (description.classes, description.channels, description.trained) == (7, 3, True)


@pytest.mark.parametrize("name", ["submodule.weight", "module.weight", "a.module.weight"])
def test_a_layer_keeps_a_name_that_looks_like_a_wrapper(name):
    for prefix in ("", "module."):
        assert strip_wrappers({prefix + name: 1}, [name]) == {name: 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "fc.bias"}, "missing, such as fc.bias"),
        (lambda s: s | {"extra": torch.ones(1)}, "left over, such as extra"),
        (lambda s: SmallCNN(width=8).state_dict(), r"0.0.weight is \[8, 1, 3, 3\], not \[16,"),
        (lambda s: s | {"fc.bias": s["fc.bias"] * torch.nan}, "fc.bias holds NaN"),
        (lambda s: {"epoch": 3, "ema": s}, "no state dict.*'ema'"),
        (lambda s: SmallCNN(), "could run code"),
    ],
)
def test_weights_load_strictly(tmp_path, change, message):
    torch.save(change(SmallCNN().state_dict()), tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=rf"weights\.pt.*{message}"):
        load_model("small-cnn", tmp_path / "weights.pt")


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, tmp_path / "weights.pt")
    with pytest.raises(ValueError, match="refused"):
        load_model("small-cnn", tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "save"), [("w.pt", torch.save), ("w.safetensors", save_file)])
def test_a_truncated_checkpoint_is_named(tmp_path, name, save):
    save(SmallCNN().state_dict(), tmp_path / name)
    assert load_model("small-cnn", tmp_path / name)[1].trained
    os.truncate(tmp_path / name, 5000)
    with pytest.raises(ValueError, match=f"{name}: not a readable"):
        load_model("small-cnn", tmp_path / name)


def test_a_folder_alone_rebuilds_the_model(tmp_path):
    model, description = load_model(
        "resnet20:4", classes=["cat", "dög"], size=(12, 12), mean=(0.1, 0.2, 0.3), std=(0.5,)
    )
    model.train()(X)
    wrapped = torch.nn.ModuleDict({"module": model.to(memory_format=torch.channels_last)})
    save_model(tmp_path / "run", wrapped, description)
    loaded, stored = load_model(tmp_path / "run")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert stored == describe_model(tmp_path / "run")
    assert stored.to_json() == description.to_json() | {"trained": True}


def test_the_state_of_a_whole_model_brings_its_normalisation(tmp_path):
    model, _ = load_model("resnet20:4", mean=(0.1, 0.2, 0.3), std=(0.5,))
    torch.save(model.state_dict(), tmp_path / "whole.pt")
    assert torch.equal(load_model("resnet20:4", tmp_path / "whole.pt")[0](X), model(X))


def test_a_full_disk_keeps_the_saved_model(tmp_path, monkeypatch):
    before = save_model(tmp_path, *load_model("small-cnn")).read_bytes()

    def fill(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        save_model(tmp_path, *load_model("small-cnn"))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_damaged_model_is_refused(tmp_path):
    path = save_model(tmp_path, *load_model("small-cnn"))
    path.write_bytes(path.read_bytes()[:-4000] + bytes(4000))
    with pytest.raises(ValueError, match="damaged"):
        load_model(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    save_file({}, tmp_path / "model.safetensors", {"sat_ext": json.dumps({"format_version": 3})})
    with pytest.raises(ValueError, match="format version 3"):
        load_model(tmp_path)
