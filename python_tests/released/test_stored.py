"""What release 0.1.0 stored opens whole, resumes and reports."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sat_ext import Perturbation, evaluate, report
from sat_ext.cli import main
from sat_ext.data import load_data
from sat_ext.examples import Examples
from sat_ext.models import load_model
from sat_ext.results import read_results
from sat_ext.sweep import Sweep, read_recipe

from .make import FINISHED, STOPPED, TRAIN, write_photos

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def every(name):
    return [path.relative_to(STORED).as_posix() for path in sorted(STORED.rglob(name))]


def raw(path):
    return json.loads((STORED / path).read_text())


def run(line, out):
    assert main([*line.split(), "--device", "cpu", "--out", out]) == 0


def assert_holds(read, stored):
    """Every stored value is there under the same keys. Later versions may add others."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format_version", "identity"}:
            assert_holds(read[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


@pytest.mark.parametrize("path", every("results.json"))
def test_results_open_whole(path):
    assert_holds(read_results(path), raw(path))


@pytest.mark.parametrize("path", every("examples.safetensors"))
def test_examples_open_whole(path):
    examples = Examples.load(path)
    for name, tensor in load_file(path).items():
        assert torch.equal(torch.tensor(getattr(examples, name)), tensor)


@pytest.mark.parametrize("path", every("perturbation.safetensors"))
def test_a_perturbation_opens_whole_and_survives_being_saved_again(path):
    with safe_open(path, "pt") as file:
        facts = json.loads(file.metadata()["facts"])
    Perturbation.load(path).save("again.safetensors")
    for uap in map(Perturbation.load, (path, "again.safetensors")):
        for name, tensor in load_file(path).items():
            assert torch.equal(getattr(uap, name), tensor), name
        for name in facts.keys() - {"space"}:
            assert_holds(getattr(uap, name), facts[name])


def test_a_model_and_a_perturbation_score_as_they_did():
    model, about = load_model("finished")
    assert (about.spec, about.size, about.trained) == ("small-cnn:4", (12, 12), True)
    data = load_data("tiny.npz", classes=about.labels)
    scores = evaluate(model, data.test, Perturbation.load("aimed/perturbation.safetensors"))
    stored = raw("aimed/results.json")["models"][0]["attack"]["scores"]
    for name in ("clean_accuracy", "accuracy", "target_rate", "fooling_rate"):
        assert getattr(scores, name) == pytest.approx(stored[name])


def test_the_command_scores_a_perturbation_without_the_images_that_it_was_fitted_on():
    write_photos()  # These are the training images of `tiny.npz`.
    line = "evaluate --model finished --perturbation aimed/perturbation.safetensors --no-analyses"
    run(f"{line} --data tiny.npz", "again")
    found, stored = (read_results(name)["models"][0]["attack"] for name in ("again", "aimed"))
    assert found["scores"]["success_rate"] == stored["scores"]["success_rate"]
    assert main([*line.split(), "--data", "photos", "--out", "leaked"]) == 1


def test_a_model_says_that_its_test_images_cannot_be_checked(capsys):
    run(FINISHED["aimed"], "again")
    assert "cannot be checked" in capsys.readouterr().out


def test_a_finished_run_is_not_trained_again():
    run(FINISHED["finished"], "finished")
    torch.testing.assert_close(
        *(load_file(at / "finished/model.safetensors") for at in (Path(), STORED)), rtol=0, atol=0
    )
    found, stored = read_results("finished")["models"][0], raw("finished/results.json")["models"][0]
    assert_holds(found, {key: stored[key] for key in ("accuracy", "settings", "history")})


def test_an_attack_may_be_run_again_in_its_folder():
    run(FINISHED["aimed"], "aimed")
    assert read_results("aimed")["models"][0]["attack"]["scores"]["target_rate"] > 0.7


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_goes_on_from_all_of_its_state(name, monkeypatch):
    def finish(folder):
        run(f"{TRAIN} {STOPPED[name]}", folder)
        return load_file(f"{folder}/model.safetensors")

    monkeypatch.setattr(report, "write_report", lambda *_, **__: None)  # It takes the longest.
    write_photos()
    folder, checkpoint = f"stopped-{name}", STORED / f"stopped-{name}/checkpoint.safetensors"
    weights = finish(folder)
    entry = read_results(folder)["models"][0]
    assert len(entry["history"]) == 2 and entry["accuracy"] > 0.8
    assert_holds(entry["history"][:1], raw(f"{folder}/history.json")["history"])

    # A part of the checkpoint was taken up if changing it changes the final weights.
    with safe_open(checkpoint, "pt") as file:
        metadata, state = file.metadata(), load_file(checkpoint)
    lasting = [k for k, v in state.items() if k.startswith("defense/") and v.is_floating_point()]
    assert bool(lasting) == (name != "shared")
    for number, part in enumerate(lasting or ["model/", "optimizer/"]):
        changed = {k: -v if k.startswith(part) and v.ndim > 1 else v for k, v in state.items()}
        save_file(
            changed, shutil.copytree(STORED / folder, Path(f"{number}")) / checkpoint.name, metadata
        )
        assert any(not torch.equal(v, weights[k]) for k, v in finish(f"{number}").items()), part


def test_a_sweep_does_only_the_cell_that_was_left():
    done = ["pretrained", "shared-s8-sigma0.7-eps8"]
    assert Sweep(read_recipe("recipe.toml"), "sweep").finished == done
    run("sweep recipe.toml", "sweep")
    entries = read_results("sweep")["models"]
    assert_holds(entries[:2], raw("sweep/results.json")["models"])
    assert entries[2]["name"] == "shared-s8-sigma0.7-eps24"
    old, new = (
        list(csv.DictReader((at / "sweep/results.csv").read_text("utf-8-sig").splitlines()))
        for at in (STORED, Path())
    )
    assert_holds(new[:2], old)


def test_runs_are_reported_and_an_evaluation_joins_its_training_run():
    found = report.load("finished", "evaluated", "aimed")
    assert (
        len(found) == 3
        and len(report.training_curves(found[1:2]).axes[0].lines[0].get_xdata()) == 8
    )
    assert len(report.comparisons(found)) == 3
    page = report.write_report("finished", "evaluated", "aimed", "sweep", out="compared")
    text = Path(page).read_text("utf-8")
    assert "135 grey levels" in text and "“Bag”" in text and "shared-s8-sigma0.7-eps8" in text


def test_a_report_is_redrawn_over_the_old_one():
    Path("evaluated/report.html").write_text(
        "<footer>Drawn by <code>sat-ext report</code> from evaluated."
    )
    Path("evaluated/report-figures").mkdir()
    assert main(["report", "evaluated"]) == 0
    assert "191 grey levels" in Path("evaluated/report.html").read_text("utf-8")
