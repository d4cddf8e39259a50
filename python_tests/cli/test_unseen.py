"""A model is scored only on images that it has not learnt from, however they are presented."""

import copy
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import sat_ext
from sat_ext.data import DataNotice, load_data
from sat_ext.evaluation.assessment import Plan, assess
from sat_ext.evaluation.inputs import load_for_attack
from sat_ext.models import load_model, save_model
from sat_ext.results import read_results
from sat_ext.training.inputs import load_for_training
from sat_ext.training.settings import Settings


def images(split):
    return {split.read(row)[0].numpy().tobytes() for row in range(len(split))}


def renamed():
    for path in Path("photos").glob("*/*.png"):
        (folder := Path("moved/train", path.parent.name)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"copy of {path.name}")
    return "moved"


def repacked():
    paths = sorted(Path("photos").glob("*/*.png"))
    x, y = [np.array(Image.open(p)) for p in paths], ["ab".index(p.parent.name) for p in paths]
    np.savez("packed.npz", x=x, y=y)
    return "packed.npz"


@pytest.mark.parametrize("again", [renamed, repacked])
def test_the_same_images_in_another_form_get_the_same_score(sat, again):
    sat("train --out run")
    data, original = again(), load_data("photos")
    assert images(load_data(data).test) & images(original.train)
    printed = sat(f"attack --data {data} --model run --out scored")
    assert "that the model has learnt from" in printed
    trained, scored = read_results("run"), read_results("scored")
    assert scored["models"][0]["accuracy"] == trained["models"][0]["accuracy"]
    assert scored["data"]["id"] == trained["data"]["id"]
    for memory in (None, 0):
        with pytest.warns(DataNotice):
            _, splits, _ = load_for_attack(
                data, "small-cnn:4", "run/model.safetensors", memory=memory
            )
        assert images(splits.test) == images(original.test)
        assert images(splits.train) == images(original.train)


def test_the_functions_leave_learnt_images_out_too(sat, device):
    sat("train --out run")
    model, data = load_model("run")[0].to(device), load_data(renamed())
    learnt = images(load_data("photos").train)
    x, y = data.test.tensors()
    new = [image.numpy().tobytes() not in learnt for image in data.test.images]
    assert 0 < sum(new) < len(new)
    expected = sat_ext.evaluate(model, (x[new], y[new]))
    with pytest.warns(DataNotice, match=f"left out {new.count(False)} images"):
        assert sat_ext.evaluate(model, data.test) == expected
    with pytest.warns(DataNotice, match="left out"):
        found = sat_ext.pgd_accuracy(model, data.test, 1e-6, steps=1, fast=False)
    assert found == pytest.approx(expected.accuracy)
    with pytest.warns(DataNotice, match="no test score"):
        assert sat_ext.evaluate(model, load_data("photos").train).images == 48


def test_the_options_of_the_training_are_taken_unless_others_are_given(sat):
    sat("train --out run --held-out 0.3 --split-seed 1")
    printed = sat("attack --model run --out same")
    assert "took held_out 0.3, split_seed 1 from" in printed and "left out" not in printed
    assert read_results("same")["data"]["id"] == read_results("run")["data"]["id"]
    assert "left out 12 test images" in sat("attack --model run --held-out 0.5 --out wider")
    assert "took held" not in sat("attack --model run --no-inherit --out plain")
    assert "learnt from every test image" in sat("attack --model run --validation --out no", 1)


def test_void_is_inherited(sat):
    masks = np.random.default_rng(0).integers(3, size=(20, 8, 8), dtype=np.uint8)
    np.savez("scenes.npz", x=masks * 100, y=masks)
    sat("train --data scenes.npz --model small-fcn:4 --void 0 --out run")
    assert "took void 0" in sat("attack --data scenes.npz --model run --out scored")
    (trained,), (scored,) = (read_results(name)["models"] for name in ("run", "scored"))
    assert scored["mean_iou"] == trained["mean_iou"]
    model, about = load_model("run")
    data = load_data("scenes.npz", classes=about.labels, **about.input_options())
    assert sat_ext.evaluate(model, data.test).mean_iou == trained["mean_iou"]


def test_fine_tuning_remembers_the_parents_images(sat):
    sat("train --out parent")
    others = np.random.default_rng(1).integers(256, size=(40, 8, 8), dtype=np.uint8)
    np.savez("others.npz", x=others, y=np.arange(40) % 2, class_names=["a", "b"])
    sat("train --data others.npz --model parent --out child")
    parent, child = (read_results(name)["models"][0] for name in ("parent", "child"))
    assert child["parent"] == parent["id"] != child["id"]
    with pytest.warns(DataNotice, match="left out"):
        _, splits, _ = load_for_attack(renamed(), "child")
    assert not images(splits.test) & images(load_data("photos").train)


def test_weights_alone_tell_nothing_and_say_that_they_cannot_be_checked(sat):
    sat("train --out run")
    shutil.copy("run/model.safetensors", "published.safetensors")
    assert "cannot be checked" not in sat("attack --model run --out known")
    assert "cannot be checked" in sat("train --weights published.safetensors --out child")
    assert "cannot be checked" in sat("attack --model child --out unknown")
    model, _ = load_model("run")
    torch.save(model, pickled := io.BytesIO())
    assert copy.deepcopy(model).provenance.learnt[0].tobytes()[:8] not in pickled.getvalue()
    assert torch.load(io.BytesIO(pickled.getvalue()), weights_only=False).provenance is None


def test_a_record_belongs_to_its_weights_whatever_they_are_called(sat):
    sat("train --out run")
    sat("train --out other --split-seed 1")
    Path("run/model.safetensors").rename("run/best.safetensors")
    shutil.copy("other/model.safetensors", "run")
    assert load_model("run/best.safetensors")[0].provenance.complete
    assert "cannot be checked" in sat("attack --model run --out scored")
    line = "attack --model small-cnn:4 --weights run/checkpoint.safetensors --out wrong"
    assert "whose weights are in model.safetensors" in sat(line, 1)


def test_weights_that_learnt_on_in_ones_own_loop_cannot_be_checked(sat, device):
    sat("train --out run")
    model, about = load_model("run")
    save_model("same", model.to(device, memory_format=torch.channels_last), about)
    model(load_data("photos").test.tensors()[0].to(device)).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    save_model("further", model, about)
    assert "cannot be checked" not in sat("attack --model same --out known")
    printed = sat(f"attack --data {renamed()} --model further --out unknown")
    assert "cannot be checked" in printed and "that the model has learnt from" in printed


def test_so_it_is_between_two_trainings_in_one_process(sat):
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), load_data("photos")
    for _ in range(2):
        sat_ext.train(model, data, Settings("none", epochs=1, batch_size=8))
    assert model.provenance.complete
    model[1].bias.detach().add_(1)
    with pytest.warns(DataNotice, match="cannot be checked"):
        sat_ext.train(model, data, Settings("none", epochs=1, batch_size=8))
    assert not model.provenance.complete


def test_a_run_that_began_with_copies_of_test_images_goes_on_and_is_not_scored_on_them(sat):
    """Release 0.1.0 left out only files with the same bytes."""
    shutil.copytree("photos", "leaky/train")
    for path in Path("photos").glob("*/?.png"):
        (folder := Path("leaky/test", path.parent.name)).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / f"{path.stem}.bmp")
        Image.open(path).rotate(90).save(folder / path.name)
    model, about, data = load_for_training("leaky", "small-cnn:4", keep_copies=True)
    with pytest.warns(UserWarning, match="left out 10 test images"):
        settings = Settings("none", epochs=2, batch_size=8)
        sat_ext.train(model, data, settings, out="run", description=about)
    Path("run/model.safetensors").unlink()
    assert "60 training" in sat("train --data leaky --out run")
    assert len(load_model("run")[0].provenance.held_out) == 10
    assert "50 training" in sat("train --data leaky --out new")


def test_a_module_of_ones_own_remembers_too(sat, device):
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), load_data("photos")
    entry = sat_ext.train(model, data, Settings("none", epochs=2, batch_size=8), device=device)
    with pytest.warns(DataNotice, match="left out"):
        found = assess(model, load_data(renamed()), Plan(0.1, budget=200, analyses=False))
    assert (found.accuracy, found.attack.scores.images) == (entry["accuracy"], 12)
    with pytest.raises(TypeError, match=r"takes the Splits.*not a DataLoader"):
        sat_ext.train(model, torch.utils.data.DataLoader(data.train))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 2), nn.Linear(64, 2)

    def forward(self, x):
        return self.first(x.flatten(1)), self.second(x.flatten(1))


def test_the_chosen_output_is_trained_and_stored(sat):
    Path("two_heads.py").write_text(f"from {__name__} import TwoHeads")
    model = "--model two_heads:TwoHeads"
    assert "--output" in sat(f"train {model} --out unsure", 1)
    assert "no 2 in it" in sat(f"train {model} --output 2 --out wrong", 1)
    sat(f"train {model} --output 1 --out run")
    sat(f"attack {model} --weights run --out scored")
    network, _, data = load_for_training("photos", "two_heads:TwoHeads", "run")
    x, y = data.test.tensors()
    accuracy = (network.network(x)[1].argmax(1) == y).float().mean().item()
    assert read_results("scored")["models"][0]["accuracy"] == pytest.approx(accuracy)


def test_a_command_begins_with_what_it_understood(sat):
    first, *rest = sat("train --out run --mean 0.4 --std 0.2").splitlines()
    assert first.startswith(
        "photos: 48 training and 12 test images of 1x8x8, with 2 classes (a, b)"
    )
    assert "less 0.4, divided by 0.2" in rest[1]
    assert sat("attack --model run --out scored").splitlines()[:2] == [first, rest[0]]


def test_it_also_says_what_became_of_the_head(sat):
    assert "head" not in sat("train --out run") + sat("train --model run --out same")
    torch.save(load_model("run")[0].network.state_dict(), "plain.pth")
    assert "keeping their head" in sat("train --weights plain.pth --out kept")
    Path("photos/b").rename("photos/c")
    assert "a fresh one takes its place" in sat("train --model run --out fresh")
    assert "with 1 channels, not 3" in sat("attack --model fresh --channels 3 --out wrong", 1)
