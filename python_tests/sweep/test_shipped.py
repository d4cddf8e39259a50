"""Each shipped recipe, by name and at a tiny size, on generated files in its data's real layout."""

import csv
import pickle
from dataclasses import replace
from importlib import import_module
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image

from sat_ext.class_names import imagenet_classes
from sat_ext.cli import main
from sat_ext.data import load_data
from sat_ext.models import load_model, save_model
from sat_ext.records.recipe import RECIPES
from sat_ext.results import read_results
from sat_ext.sweep import read_recipe, recipe
from sat_ext.sweep.cells import distinct_cells

RANDOM = np.random.default_rng(0)


def save(path, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = RANDOM.integers(256, size=(32, 32, 3)) if pixels is None else pixels
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def cifar10(root):
    (folder := root / "cifar-10-batches-py").mkdir(parents=True)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        batch = {"data": RANDOM.integers(256, size=(14, 3072), dtype=np.uint8), "labels": [3] * 14}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=4))
    return "resnet20:2"


def imagenet(root):
    """The first class is not among the 200, and the second is the first of them."""
    for role, count in (("train", 16), ("val", 2)):
        for wnid in ("n01440764", "n01443537", "n12267677"):
            for number in range(count):
                save(root / role / wnid / f"{wnid}_{number}.JPEG")
    model, about = load_model("wrn50-2:1", classes=imagenet_classes(), size=(32, 32))
    save_model(root.parent / "start", model, replace(about, trained=True))
    return str(root.parent / "start")


def cityscapes(root):
    for role, city, count in (("train", "ulm", 8), ("val", "lindau", 2)):
        for number in range(count):
            stem = f"{role}/{city}/{city}_{number:06}_000019"
            save(root / f"leftImg8bit/{stem}_leftImg8bit.png")
            save(root / f"gtFine/{stem}_gtFine_labelIds.png", RANDOM.choice([0, 7, 23], (32, 32)))
    return "fcn8s:1"


def camvid(root):
    for role, count in (("train", 8), ("val", 1), ("test", 2)):
        for number in range(count):
            save(root / f"images/{role}/{role}{number}.png")
            save(root / f"masks/{role}/{role}{number}.png", RANDOM.choice([0, 3, 11], (32, 32)))
    return "fcn8s:1"


def listed(value):
    return value if isinstance(value, list) else [value]


def shrunk(table):
    """One step of one radius for each defense and sharedness, and a few gradients an attack."""
    table.pop("size", None)
    grids = table["grid"] = listed(table["grid"])
    widest = max(max(listed(grid.get("sharedness", 8))) for grid in grids)
    tiny = {"epochs": 1, "batch_size": max(widest, 8)}
    table["train"] = table.get("train", {}) | tiny
    if "pretrain" in table:
        table["pretrain"] |= tiny
    for grid in grids:
        grid |= {key: listed(grid[key])[0] for key in ("eps", "sigma", "seed") if key in grid}
        grid |= {key: 1 for key in ("epochs", "pool_passes") if key in grid}
        if grid.get("defense") in ("fixed-pool", "fictitious-play"):
            grid |= {"pool_size": 1, "pool_images": 2}
    # A later grid of a defense that was run already would only repeat it.
    kinds = {(grid.get("defense"), str(grid.get("sharedness"))): grid for grid in reversed(grids)}
    table["grid"] = [*reversed(kinds.values())]
    for attack in listed(table["attack"]):
        attack |= {"budget": 2, "analyses": False, "fast": False}
        attack.get("options", {}).pop("batch_size", None)
    return table


HEAPS = {("adversarial", 1), ("shared", 5)}
CIFAR = {("adversarial", 1), ("shared", 8), ("shared", 64)}
CIFAR |= {("fixed-pool", None), ("fictitious-play", None)}
BOTH = {("spgd", False), ("portfolio", False)}
AIMED = BOTH | {("spgd", True), ("portfolio", True)}


@pytest.mark.parametrize(
    ("name", "write", "classes", "defenses", "attacks"),
    [
        ("cifar10", cifar10, 10, CIFAR, BOTH),
        ("imagenet200", imagenet, 200, {("adversarial", 1), ("shared", 32)}, BOTH),
        ("cityscapes", cityscapes, 19, HEAPS, AIMED),
        ("camvid", camvid, 11, HEAPS, AIMED),
        ("fast", cifar10, 10, {("warm", 1)}, BOTH),
    ],
)
def test_a_recipe_runs_by_name(tmp_path, monkeypatch, name, write, classes, defenses, attacks):
    parse = recipe.parse_recipe
    monkeypatch.setattr(recipe, "parse_recipe", lambda table: parse(shrunk(table)))
    # Drawing is slow, and has its own tests.
    monkeypatch.setattr(import_module("sat_ext.cli.sweep"), "say_report", lambda _: None)
    data, out = tmp_path / "data", tmp_path / "out"
    model = write(data)
    assert main(["sweep", name, "--data", str(data), "--model", model, "--out", str(out)]) == 0

    results = read_results(out)
    assert len(results["data"]["class_names"]) == classes
    hardened = [entry for entry in results["models"] if not entry["baseline"]]
    assert {
        ((e["settings"]["defense"], e["settings"]["sharedness"]), (a["name"], a["targeted"]))
        for e in hardened
        for a in [e["attack"]]
    } == {(defense, attack) for defense in defenses for attack in attacks}


@pytest.mark.parametrize("name", ["cifar10", "imagenet200"])
def test_a_recipe_has_the_cells_of_the_papers_table(name):
    rows = csv.reader((files("sat_ext.report") / "paper.csv").read_text().splitlines())
    published = {tuple(map(float, row[1:4])) for row in rows if row[0] == name} - {(0, 0, 0)}
    cells = distinct_cells(read_recipe(name, data="d").grid, load_data("fashion-sample"))
    heaps = [s for s in cells.values() if s.defense in ("shared", "adversarial")]
    assert {(s.sigma, s.sharedness, round(s.eps * 255)) for s in heaps} == published


def test_every_recipe_parses_and_the_help_names_it(capsys):
    assert main(["sweep", "--help"]) == 0
    words = capsys.readouterr().out.replace(",", " ").replace(".", " ").split()
    for name in RECIPES:
        assert name in words and read_recipe(name, data="d").grid


def test_a_bare_folder_keeps_the_recipes_reader(tmp_path):
    for given, read in ((tmp_path, f"imagenet200:{tmp_path}"), ("mine.npz", "mine.npz")):
        assert read_recipe("imagenet200", data=str(given)).inputs["data"] == read
    with pytest.raises(ValueError, match="--data DIR"):
        read_recipe("imagenet200")
    with pytest.raises(FileNotFoundError, match=r"nor one of .*cifar10"):
        read_recipe("cifar")
