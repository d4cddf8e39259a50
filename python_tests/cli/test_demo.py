from dataclasses import replace

import pytest
from PIL import Image

from sat_ext import demo
from sat_ext.cli import main
from sat_ext.data import fashion_sample
from sat_ext.models import load_model
from sat_ext.results import read_results


def test_the_demo_hardens_a_model(tmp_path, capsys, monkeypatch):
    whole = demo.classification()
    defenses = whole.defenses | {"adversarial": replace(whole.defenses["adversarial"], epochs=1)}
    plan = replace(whole.plan, budget=2000, test_images=500, analyses=False)
    monkeypatch.setattr(
        demo, "classification", lambda: replace(whole, defenses=defenses, plan=plan)
    )
    assert main(["demo", "--out", str(tmp_path)]) == 0

    models = {entry["name"]: entry for entry in read_results(tmp_path)["models"]}
    assert list(models) == ["undefended", "adversarial", "shared"]
    # Over seeds and CPUs it gains a factor of 3 or so, and both accuracies lie near 87%.
    assert models["shared"]["eps_uni"] > 1.8 * models["undefended"]["eps_uni"]
    assert min(models[name]["accuracy"] for name in ("shared", "undefended")) > 0.8
    x, y = fashion_sample().test.tensors()
    printed = capsys.readouterr().out
    for name, entry in models.items():
        right = load_model(tmp_path / name)[0](x).argmax(1) == y
        assert entry["accuracy"] == pytest.approx(right.float().mean().item(), abs=2e-3)
        assert f"{entry['accuracy']:.1%}" in printed
        with Image.open(tmp_path / name / "perturbation.png") as picture:
            assert picture.getextrema()[1] - 128 == pytest.approx(entry["eps_uni"] * 255, abs=1)
    assert (tmp_path / "report.html").exists()
