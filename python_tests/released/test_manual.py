"""The programs, command lines and names in the user pages of release 0.1.0 still work."""

import copy
import dataclasses
import inspect
import math
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import typer

import sat_ext
from sat_ext import report
from sat_ext.cli import app, main
from sat_ext.data import load_data
from sat_ext.evaluation.assessment import Plan
from sat_ext.models import Description, load_model
from sat_ext.results import read_results
from sat_ext.sweep import parse_recipe
from sat_ext.training.inputs import load_for_training
from sat_ext.training.settings import Settings

from .make import write_photos

HERE = Path(__file__).parent
# Small local stand-ins for what the pages download or train at length.
SHRUNK = {
    "timm/resnet18.a1_in1k": "finished",
    '"fashion-sample"': '"tiny.npz"',
    "--data cifar10": "--data tiny.npz",
    "resnet20": "resnet20:4",
    "UNDEFENDED": "finished",
    "runs/demo": "evaluated",
}
NAMES = {
    "": "SharedAdversarialLoss HeapAdversary universal_attack Perturbation evaluate train "
    "universal_robustness risk_ladder pgd_accuracy ops",
    ".ops": "heap_sum heap_apply sign_step_ linf_clip_ heap_step_ capped_cross_entropy "
    "capped_cross_entropy_with_grad reference.heap_sum reference.heap_step_",
    ".ops.layers": "relu_backward scale_relu relu_max_pool relu_max_pool_backward",
    ".data": "Loader load_data Splits TensorSplit Augment display_names fashion_sample",
    ".models": "load_model describe_model save_model Model Normalize Description SmallCNN",
    ".report": "load finding most_robust comparisons write_report perturbed_images pareto_front "
    "segmentation_panel error_against_radius predicted_classes risk_ladder training_curves "
    "perturbations",
    ".sweep": "Sweep read_recipe parse_recipe",
    ".results": "read_results",
    ".examples": "Examples.load",
}
KEYWORDS = {
    "HeapAdversary": "eps sharedness steps step_size cap random_start mean std bounds fast "
    "ignore_index across_ranks",
    "SharedAdversarialLoss": "eps sharedness sigma mean std bounds ignore_index across_ranks",
    "universal_attack": "eps method budget target mask fast mean std bounds ignore_index "
    "across_ranks",
    "universal_robustness": "rate method budget target mask fast mean std bounds ignore_index "
    "across_ranks",
    "evaluate": "mean std bounds ignore_index across_ranks",
    "train": "description out plan device progress",
    "data:load_data": "classes size channels void held_out split_seed validation memory",
    "data:Loader": "device augment seed rank world workers",
    "models:load_model": "weights classes channels size mean std",
    "attacks.spgd:Spgd": "steps batch_size gamma cap",
    "attacks.deepfool:DeepFool": "rate passes batch_size",
    "report:segmentation_panel": "scene",
    "report:perturbations": "amplify",
    "training.settings:Settings": "defense eps sharedness sigma steps step_size pool_size "
    "pool_images pool_epochs pool_passes epochs batch_size optimizer lr schedule milestones "
    "momentum weight_decay label_smoothing fine_tune shift flip precision fast seed",
}
_INPUTS = "data model weights size mean std void held-out split-seed validation device seed out"
_ATTACK = "method budget target mask test-images analyses no-analyses no-fast"
OPTIONS = {
    "demo": "task",
    "train": f"{_INPUTS} no-measure no-fine-tune no-flip no-fast "
    + KEYWORDS["training.settings:Settings"].replace("_", "-"),
    "attack": f"{_INPUTS} {_ATTACK} eps",
    "evaluate": f"{_INPUTS} {_ATTACK} rate perturbation",
    "sweep": "data model max-accuracy-loss dry-run out",
    "report": "out",
    "info": "",
}


@pytest.fixture(autouse=True)
def _among_the_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "stored", tmp_path / "stored"))
    write_photos()


def blocks(page, language, shrunk=SHRUNK):
    text = (HERE / "manual" / f"{page}.txt").read_text("utf-8").replace("\\\n", "")
    for large, small in shrunk.items():
        text = text.replace(large, small)
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def command_lines(page, shrunk=SHRUNK):
    lines = re.findall(r"sat[-_]ext (.*)", "".join(blocks(page, "sh", shrunk)))
    return [shlex.split(line, comments=True) for line in lines]


def run(page):
    """The names that a page's Python blocks leave behind, given those that it assumes."""
    model, data = load_model("finished")[0], load_data("tiny.npz")
    fit, test = data.train.tensors(), data.test.tensors()
    names = {"model": model, "x": fit[0], "y": fit[1], "fit_data": fit, "test_data": test}
    names |= {"sat_ext": sat_ext, "ops": sat_ext.ops, "torch": torch, "math": math, "eps": 0.1}
    for block in blocks(page, "python"):
        exec(block, names)
    return names


def has(thing, names):
    return [name for name in names.split() if not hasattr(thing, name)] == []


@pytest.mark.parametrize("page", ["readme", "api", "migrating"])
def test_the_attacks_run(page):
    names = run(page)
    scores, uap = names["scores"], names["uap"]
    assert scores.images == 48 and scores.accuracy <= scores.clean_accuracy
    assert has(scores, "error_rate fooling_rate target_rate success_rate interval mean_iou")
    assert has(scores, "class_iou predicted entropy") and has(uap, "reliable notes scores")
    bare = dataclasses.replace(uap, fitted_on=None)
    assert torch.equal(bare(names["x"]), (names["x"] + uap.delta).clamp(0, 1))
    if page == "api":
        assert has(names["result"], "eps perturbation scores curve noise clean reliable notes")
        assert sat_ext.evaluate(names["model"], names["test_data"], names["adversary"]).images == 48


@pytest.mark.parametrize(("page", "eps"), [("ops", 0.1), ("fast_path", 8 / 255)])
def test_a_batch_is_perturbed(page, eps):
    names = run(page)
    assert (names["x_adv"] - names["x"]).abs().max().item() == pytest.approx(eps, abs=1e-6)


def test_data_loads():
    names = run("data")
    data = names["data"]
    assert names["x"].shape == (128, 1, 12, 12) and len(data.test.subset(torch.arange(3))) == 3
    assert has(data, "name class_names classes shape dense augment labelled palette validation")
    assert data.train.images.dtype == torch.uint8 and len(data.train.labels) == 96


def test_models_load():
    names = run("models")
    about = names["about"]
    assert about.labels == ("Bag", "Sneaker", "Trouser") and has(
        names["model"], "network normalize"
    )
    assert has(about, "spec classes class_names channels size mean std trained")
    assert Description.from_json(about.to_json()) == about


def test_training_runs():
    entry = run("training")["entry"]
    assert entry["history"] == read_results("runs/shared")["models"][0]["history"]
    assert 0 <= entry["accuracy"] <= 1 and len(entry["history"]) == 2
    model, _, data = load_for_training("tiny.npz", "finished")
    settings, plan = Settings(defense="none", epochs=1), Plan(budget=200, analyses=False)
    entry = sat_ext.train(copy.deepcopy(model), data, settings, plan=plan)
    assert entry["rate"] == 0.75 and entry["attack"]["scores"]["images"] == 48


def test_a_sweep_runs():
    (recipe,) = blocks("sweeps", "toml")
    assert len(parse_recipe(tomllib.loads(recipe)).grid) == 12
    small = recipe.replace('"12/255", "24/255", ', "").replace("[8, 64]", "8")
    Path("recipe.toml").write_text(f"{small}budget = 200\nanalyses = false\n")
    run("sweeps")
    assert len(read_results("runs/sweep")["models"]) == 6
    *_, dry_run, _ = command_lines("sweeps")
    assert main(dry_run) == 0


def test_a_report_is_drawn():
    assert run("reports")["results"][0].label == "finished"
    assert Path("front.pdf").read_bytes().startswith(b"%PDF")
    assert Path("evaluated", report.REPORT_FILE).is_file()


@pytest.mark.parametrize("name", ["raw_ops", "one_line_loss", "amp_and_compile"])
def test_the_examples_run(name):
    example = runpy.run_path(HERE / "manual" / "examples" / f"{name}.py")
    options = {"backend": "aot_eager"} if name == "amp_and_compile" else {}
    model = example["train"](2, "cpu", **options)
    x, y = load_data("fashion-sample").test.subset(torch.arange(32)).tensors()
    x_adv = example["attack"](model, x, y, **options) if "attack" in example else x
    assert (x_adv - x).abs().max() <= 24 / 255 + 1e-6 and model(x_adv).isfinite().all()


@pytest.mark.parametrize("pages", [["readme"], ["training", "reports"], ["results"]], ids="+".join)
def test_the_command_lines_run(pages):
    short = {"train": "--epochs 1 --budget 200", "evaluate": "--budget 200", "report": ""}
    # Other tests run the demo, and the sweeps that need real data.
    shrunk = SHRUNK | {"photos/": "tiny.npz"}
    lines = [line for page in pages for line in command_lines(page, shrunk) if line[0] in short]
    for command, *words in (line for line in lines if "cityscapes:DIR" not in line):
        assert main([command, *short[command].split(), *words]) == 0
        assert Path(words[-1], report.REPORT_FILE).is_file()


def test_every_command_line_and_option_is_understood():
    commands = typer.main.get_command(app).commands
    for page in (HERE / "manual").glob("*.txt"):
        for name, *words in command_lines(page.stem, {}):
            commands[name].make_context(name, words)
    for name, options in OPTIONS.items():
        known = {word for p in commands[name].params for word in (*p.opts, *p.secondary_opts)}
        assert {f"--{option}" for option in options.split()} <= known


def test_every_name_and_keyword_is_where_it_was():
    for module, names in NAMES.items():
        for name in names.split():
            resolve_name(f"sat_ext{module}:{name}")
    for name, keywords in KEYWORDS.items():
        taken = inspect.signature(resolve_name(f"sat_ext{'.' if ':' in name else ':'}{name}"))
        if all(p.kind != p.VAR_KEYWORD for p in taken.parameters.values()):
            assert set(keywords.split()) <= taken.parameters.keys(), name
