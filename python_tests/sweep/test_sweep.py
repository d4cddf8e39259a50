"""Whole sweeps, on dark and light images."""

import csv
import tomllib

import numpy as np
import pytest
import torch

import sat_ext.report
from sat_ext.attacks.notes import FEW_TEST_IMAGES
from sat_ext.cli import main
from sat_ext.data import load_data
from sat_ext.models import load_model
from sat_ext.results import read_results
from sat_ext.sweep import Sweep, parse_recipe

RECIPE = """
data = "=shades.npz"
model = "small-cnn:4"
mean = [0.4]
std = [0.2]
[pretrain]
epochs = 4
batch_size = 8
[train]
epochs = 1
batch_size = 8
steps = 1
[attack]
method = "spgd"
options.steps = 2
rate = 0.45
analyses = false
"""
SHARED = '[[grid]]\nsharedness = 4\neps = ["8/255"]\n'


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shades(60)


def write_shades(count):
    labels = np.arange(count) % 2
    noise = np.random.default_rng(0).integers(60, size=(count, 8, 8))
    np.savez("=shades.npz", x=(noise + 60 + 70 * labels[:, None, None]).astype(np.uint8), y=labels)


def sweep(text, out="out"):
    return Sweep(parse_recipe(tomllib.loads(text)), out)


def test_the_command_carries_on_past_a_failure_and_names_its_choice(tmp_path, capsys):
    diverging = '[[grid]]\ndefense = "none"\nlr = 1e30\n'
    (tmp_path / "r.toml").write_text(f"held_out = 0.7\n{RECIPE}{diverging}{SHARED}")
    write_shades(160)  # A choice needs enough test images.
    command = ["sweep", "r.toml", "--out", "out", "--max-accuracy-loss", "99%"]
    assert main([*command, "--dry-run"]) == 0 and not (tmp_path / "out").exists()
    assert main(command) == 1
    printed = capsys.readouterr().out
    assert "3 runs" in printed and "none-lr1e+30 failed: training diverged" in printed
    assert "training diverged" in (tmp_path / "out/report.html").read_text("utf-8")

    with open("out/results.csv", encoding="utf-8-sig", newline="") as file:
        *rows, failed = csv.DictReader(file)
    assert [row["name"] for row in rows] == ["pretrained", "shared-s4-sigma0.7-eps8"]
    assert "diverged" in failed["error"] and failed["data"] == "'=shades"
    reliable = [row for row in rows if row["reliable"] == "True"]
    best = max(reliable, key=lambda row: (float(row["eps_uni_255"]), float(row["accuracy"])))
    assert f"is “{best['name']}”" in printed.splitlines()[-1]

    test = load_data("=shades.npz", held_out=0.7).test
    for row in rows:
        model, about = load_model(f"out/{row['name']}")
        saved = sat_ext.Perturbation.load(f"out/{row['name']}/spgd/perturbation.safetensors")
        scores = sat_ext.evaluate(model, test, saved)
        assert about.mean == (0.4,) and float(row["accuracy"]) == scores.clean_accuracy
        assert float(row["success_rate"]) == scores.success_rate
        assert float(row["perturbation_eps_255"]) == pytest.approx(saved.eps * 255, abs=1e-3)
        low, eps, high = (float(row[f"eps_uni{end}_255"] or "inf") for end in ("_low", "", "_high"))
        assert low < eps <= high and eps - 1e-3 <= saved.eps * 255 == pytest.approx(eps, abs=2)


def test_nothing_is_chosen_on_a_dozen_test_images(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sat_ext.report, "write_report", lambda *_, **__: None)
    (tmp_path / "r.toml").write_text(RECIPE + SHARED)
    assert main(["sweep", "r.toml", "--out", "out"]) == 0
    *lines, choice = capsys.readouterr().out.splitlines()
    assert "No model" in choice and sum(FEW_TEST_IMAGES in line for line in lines) == 2
    with open("out/results.csv", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            assert row["reliable"] == "False" and FEW_TEST_IMAGES in row["doubts"]


def test_a_restart_does_only_what_is_missing_and_ends_the_same(tmp_path):
    text = RECIPE + SHARED.replace('"8/255"', '"8/255", "16/255"')
    list(sweep(text, "whole").run())
    list(sweep(RECIPE + SHARED).run())
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/*/**/*.*")}
    again = sweep(text)
    assert again.finished == ["pretrained", "shared-s4-sigma0.7-eps8"]
    list(again.run())
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    whole, resumed = (load_model(f"{o}/shared-s4-sigma0.7-eps16")[0] for o in ("whole", "out"))
    torch.testing.assert_close(whole.state_dict(), resumed.state_dict(), rtol=0, atol=0)
    radii = [[m["eps_uni"] for m in read_results(o)["models"]] for o in ("whole", "out")]
    assert radii[0] == radii[1] and len(radii[0]) == 3

    for old, new in (
        ("steps = 1", "steps = 2"),
        ("options.steps = 2", "budget = 9"),
        ("[0.4]", "[0.5]"),
    ):
        with pytest.raises(FileExistsError, match="made by another recipe"):
            sweep(text.replace(old, new))


def test_a_second_recipe_adds_its_rows_and_must_have_the_same_start():
    list(sweep(RECIPE + SHARED).run())
    first = read_results("out")["models"]
    second = f"{RECIPE}name = 'other'\n{SHARED.replace('8/255', '16/255')}"
    cells = sweep(second).run()
    next(cells)
    with pytest.raises(FileExistsError, match="in use"):
        next(sweep(second).run())
    assert read_results("out")["models"][:2] == first
    list(cells)
    rows = read_results("out")["models"]
    assert rows[:2] == first and len(rows) == 4
    with open("out/results.csv", encoding="utf-8-sig") as file:
        assert [row["attack"] for row in csv.DictReader(file)] == ["spgd"] * 2 + ["other"] * 2
    with pytest.raises(FileExistsError, match="starting training data"):
        sweep(f"held_out = 0.5\n{second.replace('other', 'third')}")
    learnt = load_model(f"out/{rows[-1]['name']}")[0].provenance
    assert learnt.complete and len(learnt.learnt) == 48


def test_an_l2_sweep_keeps_its_radii_in_pixel_units():
    list(sweep(f"norm = 'l2'\n{RECIPE}[grid]\nsharedness = 4\neps = 1.5").run())
    with open("out/results.csv", encoding="utf-8-sig") as file:
        _, row = csv.DictReader(file)
    assert (row["norm"], row["attack_norm"], row["eps"]) == ("l2", "l2", "1.5")
    saved = sat_ext.Perturbation.load(f"out/{row['name']}/spgd-l2/perturbation.safetensors")
    assert saved.threat == sat_ext.L2(float(row["eps_uni"]))
    assert row["eps_255"] == row["eps_uni_255"] == ""


def test_each_round_of_a_fixed_pool_is_a_point():
    pool = "[grid]\ndefense = 'fixed-pool'\nepochs = 2\n"
    work = sweep(
        RECIPE.replace("[train]", "[train]\npool_size = 1\npool_epochs = 1\npool_images = 4") + pool
    )
    _, (name, entries) = work.run()
    assert [(e["name"], len(e["history"])) for e in entries] == [(f"{name}/round-1", 1), (name, 2)]


def test_what_needs_the_data_is_checked_before_any_work(tmp_path):
    with pytest.raises(ValueError, match=r"add a \[pretrain\] table"):
        sweep(RECIPE.replace("[pretrain]\nepochs = 4\nbatch_size = 8", "") + SHARED)
    with pytest.raises(ValueError, match="target 7 is not among the 2 classes"):
        sweep(f"{RECIPE}target = 7\n{SHARED}")
    assert not (tmp_path / "out").exists()
