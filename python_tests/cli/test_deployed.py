"""The commands on models as they are deployed: in an ONNX file, or quantised."""

import copy
import json

import pytest
import torch

from sat_ext.cli import main

from ..toys import fashion, quantised

pytestmark = pytest.mark.filterwarnings("ignore")
QUANTISED = "python_tests.cli.test_deployed:eight_bits"


def eight_bits():
    model, (x, _), _ = fashion()
    return quantised(copy.deepcopy(model), x)


def original():
    return fashion()[0]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    pytest.importorskip("onnxruntime")
    path, (model, (x, _), _) = tmp_path_factory.mktemp("onnx") / "model.onnx", fashion()
    torch.onnx.export(model, (x[:16],), path, dynamo=False)
    return path


def measure(command, model, out, *more):
    arguments = f"--data fashion-sample --model {model} --out {out} --test-images 300".split()
    assert main([command, *arguments, *map(str, more)]) == 0
    return json.loads((out / "results.json").read_text())["models"][0]


def test_an_onnx_file_is_attacked_by_its_scores(exported, tmp_path):
    found = measure("attack", exported, tmp_path, "--eps", "40/255", "--budget", 8000, "--analyses")
    attack = found["attack"]
    assert attack["scores"]["success_rate"] > attack["noise_rate"] + 0.15
    assert attack["method"] == "scores" and not attack["reliable"]
    assert "analyses were skipped" in attack["notes"][-1]


def test_the_originals_perturbation_carries_over_to_its_onnx_file(exported, tmp_path):
    own = measure(
        "attack", QUANTISED.replace("eight_bits", "original"), tmp_path, "--eps", "30/255"
    )
    saved = tmp_path / "perturbation.safetensors"
    found = measure("evaluate", exported, tmp_path / "onnx", "--perturbation", saved)
    rates = [entry["attack"]["scores"]["success_rate"] for entry in (own, found)]
    assert rates[1] == pytest.approx(rates[0], abs=0.01)
    assert "analyses were skipped" in found["attack"]["notes"][-1]


def test_a_quantised_model_is_attacked_by_gradients(tmp_path):
    found = measure("attack", QUANTISED, tmp_path, "--eps", "30/255", "--analyses")
    attack = found["attack"]
    assert attack["scores"]["success_rate"] > 0.6 and attack["reliable"]
    assert found["pgd"]["accuracy"] < 0.2 and "straight through" in attack["notes"][0]


@pytest.mark.parametrize("kind", ["onnx", "quantised"])
def test_neither_is_trained(kind, exported, tmp_path, capsys):
    model = exported if kind == "onnx" else QUANTISED
    assert main(f"train --data fashion-sample --model {model} --out {tmp_path / 'run'}".split())
    assert "floating-point model" in " ".join(capsys.readouterr().err.split())
