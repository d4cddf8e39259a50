"""No file of the user's is touched, and no result is another run's."""

import shutil
from pathlib import Path

import pytest

from sat_ext import Perturbation
from sat_ext.data import load_data
from sat_ext.records.folder import claimed
from sat_ext.report import comparisons, load
from sat_ext.report.page import write_report
from sat_ext.results import read_results

RECIPE = "data = 'photos'\nmodel = 'run'\n[grid]\nepochs = 1"


def tree(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    "name",
    [
        *("history.json", "results.csv", "results.json", "report.html", "report-figures/a.png"),
        *("checkpoint.safetensors", "sat_ext.json", "notes.txt"),
    ],
)
def test_a_folder_with_a_file_of_the_users_is_refused_by_every_command(sat, name):
    sat("train --out run")
    Path("recipe.toml").write_text(RECIPE)
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text('{"mine": true}')
    before = tree()
    for line in ("train", "attack --model run", "sweep recipe.toml", "demo"):
        assert "choose a new or empty folder" in sat(f"{line} --out mine", 1)
    with pytest.raises(FileExistsError, match="choose a new or empty folder"):
        write_report("run", out="mine")
    assert tree() == before


def test_a_log_is_no_obstacle_and_a_mistake_leaves_nothing(sat):
    Path("run").mkdir()
    Path("run/slurm-1.out").write_text("queued")
    before = tree()
    for out in ("run", "new"):
        sat(f"train --shift 50 --out {out}", 1)
    assert tree() == before
    sat("train --out run")


def test_a_report_replaces_only_what_a_report_wrote(sat):
    sat("train --out run")
    for name in ("report.html", "report-figures/training-curves.png"):
        (path := Path("run", name)).parent.mkdir(exist_ok=True)
        path.write_text("mine")
        with pytest.raises(FileExistsError, match="is not from a report"):
            write_report("run")
        assert path.read_text() == "mine"
        path.unlink()
    write_report("run").unlink()
    assert write_report("run").is_file()


def test_output_inside_the_data_never_becomes_data(sat):
    before = load_data("photos")
    sat("train --out photos/runs/a")
    sat("attack --model photos/runs/a --out photos/a/attacked")
    write_report("photos/runs/a", out="photos/compared")
    after = load_data("photos")
    assert (after.describe(), after.identity) == (before.describe(), before.identity)
    assert "choose a new or empty folder" in sat("train --out photos/b", 1)


def test_one_command_holds_a_folder_at_a_time(sat):
    sat("train --out run")
    with claimed(Path("run"), "train"), claimed(Path("new"), "train"):
        before = tree()
        for line in ("train --out run", "attack --model run --out run", "train --out new"):
            assert "is in use" in sat(line, 1)
        with pytest.raises(FileExistsError, match="is in use"):
            write_report("run")
        assert tree() == before
    assert "another run (command: train, not attack)" in sat("attack --model run --out run", 1)


def test_other_measuring_options_are_measured_again_and_the_first_is_kept(sat):
    def measured(budget):
        printed = sat(f"train --out run --measure --budget {budget}")
        return "grey levels:" in printed, read_results("run")["models"][0]

    _, first = measured(200)
    assert measured(200) == (False, first)
    searched, second = measured(400)
    assert searched and second["attack"]["evaluations"] != first["attack"]["evaluations"]
    assert second["history"] == first["history"]
    assert read_results("run/earlier-1")["models"] == [first]
    assert Perturbation.load("run/earlier-1/perturbation.safetensors").eps == first["attack"]["eps"]


def test_two_data_sets_of_one_name_are_kept_apart(sat):
    for site in ("siteA", "siteB", "copy"):
        shutil.copytree("photos", f"{site}/images")
    for path in Path("siteB/images/a").glob("1*.png"):
        path.rename(f"siteB/images/b/{path.name}")
    for site in ("siteA", "siteB", "copy"):
        sat(f"train --data {site}/images --out runs/{site}")
    groups = comparisons(load("runs/siteA", "runs/siteB", "runs/copy"))
    assert [[result.label for result in group] for group in groups] == [
        ["siteA", "copy"],
        ["siteB"],
    ]
    printed = sat("report runs/siteA runs/siteB")
    assert "(siteA/images; test set" in printed and "(siteB/images; test set" in printed


def test_a_damaged_checkpoint_is_called_damaged(sat):
    sat("train --out run")
    whole = (path := Path("run/checkpoint.safetensors")).read_bytes()
    path.write_bytes(whole[:-1000] + bytes(1000))
    assert "checkpoint.safetensors is damaged" in sat("train --out run", 1)
