import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from sat_ext import L2, Perturbation
from sat_ext.attacks import notes
from sat_ext.cli import main
from sat_ext.data import fashion_sample
from sat_ext.evaluation import assessment
from sat_ext.examples import Examples
from sat_ext.models import Description, Model, Normalize, save_model

from ..toys import fashion


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("run"), fashion_sample().class_names
    description = Description("small-cnn:8", 10, names, 1, size=(28, 28), trained=True)
    save_model(folder, Model(Normalize([0.0], [1.0]), fashion()[0]), description)
    return folder


def line(command, run, out, *more):
    return [
        command,
        *f"--data fashion-sample --model {run} --out {out} --budget 600".split(),
        *more,
    ]


def entry(out):
    return json.loads((out / "results.json").read_text())["models"][0]


def predictions(out):
    x, y = fashion_sample().test.tensors()
    delta = Perturbation.load(out / "perturbation.safetensors").delta
    return fashion()[0]((x + delta).clamp(0, 1)).argmax(1), y


def test_evaluate_saves_the_proof_of_its_radius(run, tmp_path, capsys):
    assert main(line("evaluate", run, tmp_path, "--rate", "0.6")) == 0
    found, (predicted, y) = entry(tmp_path), predictions(tmp_path)
    error = (predicted != y).float().mean().item()
    assert 0.6 <= found["attack"]["scores"]["success_rate"] == pytest.approx(error, abs=2e-3)
    low, high = (f"{end * 255:.3g}" for end in found["eps_uni_interval"])
    printed, levels = capsys.readouterr().out, math.ceil(found["eps_uni"] * 255)
    radius = f"{found['eps_uni'] * 255:.3g} grey levels (unreliable)"  # For so small a budget.
    assert f"{radius}, 95% interval {low} to {high}" in printed and notes.CUT_SHORT in printed
    assert float(low) < found["eps_uni"] * 255 < float(high)
    assert found["attack"]["eps"] * 255 == pytest.approx(levels, abs=1)
    levels = round(found["attack"]["eps"] * 255)
    assert f"  {levels} grey levels, by portfolio" in printed
    assert found["ladder"]["eps"] == found["attack"]["curve"][0]["eps"] < 0.7 * found["eps_uni"]
    assert found["pgd"]["accuracy"] < 1 - found["ladder"]["rungs"][-1]["rate"]
    examples = Examples.load(tmp_path / "examples.safetensors")
    assert np.abs(examples.perturbed.astype(int) - examples.images).max() == levels

    again = tmp_path / "again"
    saved = str(tmp_path / "perturbation.safetensors")
    assert main(line("evaluate", run, again, "--perturbation", saved, "--no-analyses")) == 0
    assert entry(again)["attack"]["scores"] == found["attack"]["scores"]


def test_too_few_test_images_make_any_score_unreliable(run, tmp_path, capsys):
    few, many = tmp_path / "few", tmp_path / "many"
    attack = ["--eps", "20/255", "--method", "spgd", "--budget", "1600", "--test-images", "12"]
    assert main(line("attack", run, few, *attack)) == 0
    assert not entry(few)["attack"]["reliable"]
    assert entry(few)["attack"]["notes"] == [notes.FEW_TEST_IMAGES]
    for text in (capsys.readouterr().out, (few / "report.html").read_text("utf-8")):
        assert notes.FEW_TEST_IMAGES in text
    saved = few / "perturbation.safetensors"
    assert not Perturbation.load(saved).reliable
    assert main(line("evaluate", run, many, "--perturbation", str(saved), "--no-analyses")) == 0
    assert entry(many)["attack"]["reliable"] and not entry(many)["attack"]["notes"]


def test_an_l2_radius_is_in_pixel_units_everywhere(run, tmp_path, capsys):
    assert main(line("evaluate", run, tmp_path / "l2", "--norm", "l2", "--test-images", "300")) == 0
    found, saved = entry(tmp_path / "l2"), tmp_path / "l2/perturbation.safetensors"
    assert (
        1
        < found["eps_uni"]
        == pytest.approx(Perturbation.load(saved).delta.norm().item(), rel=1e-3)
    )
    assert found["attack"]["noise_rate"] < 0.75 <= found["attack"]["scores"]["success_rate"]
    for text in (capsys.readouterr().out, (tmp_path / "l2/report.html").read_text("utf-8")):
        assert f"{found['eps_uni']:.3g} in l2 norm" in text and "grey levels" not in text
    assert main(line("attack", run, tmp_path / "at", "--norm", "l2", "--eps", "3")) == 0
    assert Perturbation.load(tmp_path / "at/perturbation.safetensors").threat == L2(3)


def test_attack_takes_a_named_target_and_a_mask(run, tmp_path):
    mask = np.zeros((56, 56), np.uint8)
    mask[:28] = 255
    Image.fromarray(mask).save(tmp_path / "mask.png")
    aim = f"--eps 128/255 --target bag --mask {tmp_path / 'mask.png'}".split()
    tmp_path /= "out"
    assert main(line("attack", run, tmp_path, *aim)) == 0
    assert (predictions(tmp_path)[0] == 8).float().mean() > 0.8
    picture = np.array(Image.open(tmp_path / "perturbation.png"))
    assert (picture[126:] == 128).all() and (picture[:126] != 128).any()

    # The file holds the mask, so the noise control covers the same pixels.
    again, saved = tmp_path / "again", str(tmp_path / "perturbation.safetensors")
    assert main(line("evaluate", run, again, "--perturbation", saved, "--no-analyses")) == 0
    assert entry(again)["attack"]["curve"] == entry(tmp_path)["attack"]["curve"]


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--eps 10", "10/255"),
        ("--eps 0.1 --target hat", "'hat' is neither a file nor a class"),
        ("--eps 0.1 --target 10", "target 10"),
        ("--eps 0.1 --model small-cnn", "untrained"),
        ("--eps 0.1 --mean 50", "where guessing gives"),
        ("--eps 0.1 --mask none.png", "none.png"),
    ],
)
def test_a_mistake_is_one_line(run, tmp_path, capsys, more, words):
    assert main(line("attack", run, tmp_path, *more.split())) != 0
    error = capsys.readouterr().err
    assert words in error and error.count("\n") == 1


def test_another_runs_folder_is_refused(run, tmp_path, capsys):
    assert main(line("attack", run, tmp_path, "--eps", "0.1")) == 0
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for out in (tmp_path, run):
        assert main(line("attack", run, out, "--eps", "0.2")) == 1
        assert "choose a new" in capsys.readouterr().err
    assert all((tmp_path / name).read_bytes() == contents for name, contents in before.items())


def test_an_interrupted_run_can_be_run_again_and_no_other(run, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    command = line("attack", run, tmp_path, "--test-images", "50", "--eps")
    with monkeypatch.context() as patch:
        patch.setattr(assessment, "Examples", interrupt)
        assert main([*command, "0.1"]) == 130
    assert main([*command, "0.2"]) == 1
    assert Perturbation.load(tmp_path / "perturbation.safetensors").eps == 0.1
    assert main([*command, "0.1"]) == 0
    assert entry(tmp_path)["attack"]["eps"] == 0.1


def test_a_saved_perturbation_is_not_scored_on_its_fitting_images(run, tmp_path, capsys):
    x, y = fashion()[2]
    x, y = (x[:100] * 255).round().byte().numpy(), y[:100].numpy()
    np.savez(tmp_path / "all.npz", x=x, y=y)
    fitted = ["--data", str(tmp_path / "all.npz")]
    assert main(line("attack", run, tmp_path / "fit", *fitted, "--eps", "0.1")) == 0
    saved = ["--perturbation", str(tmp_path / "fit/perturbation.safetensors"), "--no-analyses"]

    # The 20 images that were held out are among the 50.
    assert main(line("evaluate", run, tmp_path / "half", *fitted, *saved, "--held-out=0.5")) == 0
    assert (
        entry(tmp_path / "half")["attack"]["scores"] == entry(tmp_path / "fit")["attack"]["scores"]
    )
    assert "Left out 30 test images" in capsys.readouterr().out
    assert main(line("evaluate", run, tmp_path / "other", *fitted, *saved, "--split-seed=1")) == 0
    assert entry(tmp_path / "other")["attack"]["scores"]["images"] < 20
    # Validation images are held out of the training split.
    assert main(line("evaluate", run, tmp_path / "none", *fitted, *saved, "--validation")) == 1
    assert "fitted on every test image" in capsys.readouterr().err


def test_two_ranks_share_the_data(run, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = line("evaluate", run, tmp_path, "--rate", "0.6", "--device", "cpu")
    subprocess.run([*torchrun, *loopback, "-m", "sat_ext", *command], check=True, timeout=300)
    scores, (predicted, y) = entry(tmp_path)["attack"]["scores"], predictions(tmp_path)
    assert scores["images"] == 2000 and scores["success_rate"] >= 0.6
    assert scores["error_rate"] == pytest.approx((predicted != y).float().mean().item(), abs=2e-3)
    assert scores["predicted"] == pytest.approx(
        torch.bincount(predicted, minlength=10).tolist(), abs=4
    )
