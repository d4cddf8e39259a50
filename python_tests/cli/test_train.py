"""`sat-ext train` and `sat-ext info`, as a user types them."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from sat_ext.cli import main
from sat_ext.data import load_data
from sat_ext.models import load_model
from sat_ext.results import read_results


@pytest.fixture
def command(tmp_path):
    """Trains on a folder of dark and light pictures."""
    random = np.random.default_rng(0)
    for name, level in (("dark", 0), ("light", 150)):
        (tmp_path / "pictures" / name).mkdir(parents=True)
        for index in range(20):
            pixels = (level + random.integers(100, size=(12, 12, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "pictures" / name / f"{index}.png")

    def words(options, out="run"):
        fixed = ["train", "--data", str(tmp_path / "pictures"), "--out", str(tmp_path / out)]
        fixed.append("--no-measure")
        return [*fixed, "--model", "small-cnn:4", "--batch-size", "8", *options.split()]

    return words


def test_a_finished_run_is_measured_once(command, tmp_path):
    assert main(command("--defense none --epochs 5")) == 0
    assert read_results(tmp_path / "run")["models"][0]["eps_uni"] is None
    assert main(command("--defense none --epochs 5 --measure --budget 100")) == 0
    measured = read_results(tmp_path / "run")
    (entry,) = measured["models"]
    assert entry["attack"]["eps"] > 0 and len(entry["history"]) == 5
    assert main(command("--defense none --epochs 5")) == 0
    assert read_results(tmp_path / "run") == measured


def test_from_a_folder_to_a_hardened_model(command, tmp_path, capsys):
    assert main(command("--defense none --epochs 5", "plain")) == 0
    hardening = f"--model {tmp_path / 'plain'} --eps 8/255 --sharedness 4 --epochs 2 --no-flip"
    assert main(command(f"{hardening} --schedule step --milestones 1")) == 0
    printed = capsys.readouterr()
    assert printed.err == "" and "\x1b" not in printed.out and "epoch 2/2" in printed.out

    results = read_results(tmp_path / "run")
    (entry,) = results["models"]
    settings = entry["settings"]
    assert results["data"]["class_names"] == ["dark", "light"]
    assert (settings["eps"], settings["fine_tune"], settings["flip"]) == (8 / 255, True, False)
    assert [record["lr"] for record in entry["history"]] == pytest.approx([0.0075, 0.00075])
    x, y = load_data(tmp_path / "pictures").test.tensors()
    model, _ = load_model(tmp_path / "run")
    assert entry["accuracy"] == (model(x).argmax(1) == y).float().mean() == 1


def test_trades_under_an_l2_radius_above_1(command, tmp_path):
    assert main(command("--defense trades --norm l2 --eps 1.5 --beta 2 --epochs 2 --steps 2")) == 0
    (entry,) = read_results(tmp_path / "run")["models"]
    assert [entry["settings"][key] for key in ("norm", "eps", "beta")] == ["l2", 1.5, 2]
    assert entry["history"][1]["loss"] < entry["history"][0]["loss"]
    assert main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "page")]) == 0


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--eps 8", 1, "write 8/255"),
        ("--norm l2", 1, "give eps"),
        ("--eps 8/0", 2, "--eps"),
        ("--defence none", 2, "--defense"),
        ("--defense best", 2, "fictitious-play"),
        ("--size 3x", 2, "HEIGHTxWIDTH"),
        ("--mean a,b", 2, "--mean"),
        ("--sigma 7", 1, "sigma must be less than or equal to 1"),
        ("--sharedness 64", 1, "more than a batch of 8"),
        ("--model resnet2", 1, "did you mean resnet20"),
        ("--data nowhere", 1, "nowhere: no such file"),
        ("--weights nowhere.pt", 1, "nowhere.pt: no such file"),
        ("--device gpu", 1, "--device gpu"),
        ("--device cuda:99", 1, "cuda:99"),
        ("--shift 50", 1, "cannot shift"),
        (f"--out {__file__}/run", 1, "Not a directory"),
        ("--lr 1e12 --defense none", 1, "diverged"),
    ],
)
def test_a_mistake_is_one_line(command, tmp_path, capsys, options, status, message):
    assert main(command(options)) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(tmp_path.glob("run/*"))


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_the_same_command_resumes_after_a_signal(command, tmp_path, capsys, stop, status):
    options = "--epochs 16 --steps 1 --device cpu"
    # A shell starts its background jobs with SIGINT ignored, which Python would keep.
    with subprocess.Popen(
        [sys.executable, "-m", "sat_ext", *command(options)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if line.startswith("epoch 2/"))
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1] and process.returncode == status
    stale = tmp_path / "run" / ".checkpoint.0123abcd.tmp.safetensors"
    stale.write_text("half a checkpoint")

    assert main(command(options)) == 0
    assert "epoch 1/" not in capsys.readouterr().out and not stale.exists()
    assert main(command(options, "whole")) == 0
    resumed, whole = (tmp_path / out / "model.safetensors" for out in ("run", "whole"))
    assert resumed.read_bytes() == whole.read_bytes()


def test_info_and_help(capsys):
    assert main(["info"]) == 0
    assert torch.__version__ in capsys.readouterr().out
    assert main(["train", "--help"]) == 0
    assert "--sharedness" in capsys.readouterr().out
