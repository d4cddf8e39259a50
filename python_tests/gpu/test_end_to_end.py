"""`sat-ext train` and `sat-ext evaluate` on a GPU, beside the same commands on the CPU."""

import numpy as np
import pytest

from sat_ext.cli import main
from sat_ext.data import fashion_sample
from sat_ext.results import read_results

pytestmark = [pytest.mark.cuda, pytest.mark.t4]

TRAIN = "train --model small-cnn:4 --epochs 2 --batch-size 64 --lr 0.05 --no-measure"
SHARED = "--defense shared --eps 0.15 --sharedness 8 --steps 2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def run(folder):
    """Runs a command on a part of the embedded sample, and returns its entry in the results."""
    sample, arrays = fashion_sample(), {}
    for name, split in [("train", sample.train.spread(3200)), ("test", sample.test.spread(1000))]:
        images, arrays[f"y_{name}"] = split.tensors()
        arrays[f"x_{name}"] = (images[:, 0] * 255).round().byte()
    np.savez(folder / "part.npz", **arrays)

    def run(command, device, out):
        places = ["--data", str(folder / "part.npz"), "--out", str(folder / out)]
        assert main([*command.split(), *places, "--device", device]) == 0
        return read_results(folder / out)["models"][0]

    return run


def losses(entry):
    return [epoch["loss"] for epoch in entry["history"]]


def test_plain_training_takes_the_cpus_steps(run):
    """Only the loader is random here, and it draws on the host, so only rounding differs."""
    command = f"{TRAIN} --defense none --precision fp32 --shift 2 --flip"
    cpu, gpu = (run(command, device, f"plain-{device}") for device in ("cpu", "cuda"))
    assert "as a CUDA graph" in gpu["execution"]
    assert losses(gpu) == pytest.approx(losses(cpu), rel=2e-3)
    assert gpu["accuracy"] == pytest.approx(cpu["accuracy"], abs=0.01)


@pytest.fixture(scope="module")
def hardened(run):
    return [run(f"{TRAIN} {SHARED}", device, f"shared-{device}") for device in ("cpu", "cuda")]


def test_shared_training_agrees_with_the_cpus(hardened):
    """The adversary's random starts differ between devices. Without it the loss is a fifth less."""
    cpu, gpu = hardened
    assert "as a CUDA graph" in gpu["execution"]
    assert losses(gpu) == pytest.approx(losses(cpu), rel=0.03)
    assert gpu["accuracy"] == pytest.approx(cpu["accuracy"], abs=0.04) and gpu["accuracy"] > 0.55


def test_evaluation_agrees_with_the_cpus(run, folder, hardened, monkeypatch):
    monkeypatch.chdir(folder)
    evaluate = "evaluate --model shared-cuda --no-analyses"
    search = f"{evaluate} --rate 0.6"
    cpu, gpu = (run(search, device, f"radius-{device}") for device in ("cpu", "cuda"))
    assert "as a CUDA graph" in gpu["attack"]["execution"] and gpu["attack"]["reliable"]
    assert gpu["accuracy"] == pytest.approx(cpu["accuracy"], abs=0.005)
    assert gpu["eps_uni"] == pytest.approx(cpu["eps_uni"], rel=0.1)

    proof = f"{evaluate} --perturbation radius-cuda/perturbation.safetensors"
    claimed, confirmed = (e["attack"]["scores"] for e in (gpu, run(proof, "cpu", "proof")))
    assert confirmed["success_rate"] == pytest.approx(claimed["success_rate"], abs=0.005)
    assert claimed["success_rate"] >= 0.6
