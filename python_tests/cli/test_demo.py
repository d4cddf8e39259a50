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
    out, other = tmp_path / "0", tmp_path / "1"
    assert main(["demo", "--out", str(out)]) == 0
    del defenses["adversarial"]
    assert main(["demo", "--out", str(other), "--seed", "1"]) == 0

    models, again = ({e["name"]: e for e in read_results(at)["models"]} for at in (out, other))
    assert list(models) == ["undefended", "adversarial", "shared"]

    def mean(name, key):
        """Another CPU rounds differently, which acts like another seed. Two runs vary less."""
        return (models[name][key] + again[name][key]) / 2

    assert mean("shared", "eps_uni") > 2 * mean("undefended", "eps_uni")
    assert mean("shared", "accuracy") > mean("undefended", "accuracy") - 0.03 > 0.8
    x, y = fashion_sample().test.tensors()
    printed = capsys.readouterr().out
    for name, entry in models.items():
        right = load_model(out / name)[0](x).argmax(1) == y
        assert entry["accuracy"] == pytest.approx(right.double().mean().item(), abs=1e-3)
        assert f"{entry['accuracy']:.1%}" in printed
        with Image.open(out / name / "perturbation.png") as picture:
            assert picture.getextrema()[1] - 128 == round(entry["attack"]["eps"] * 255)
        assert entry["eps_uni"] <= entry["attack"]["eps"] + 1e-6 < 1.1 * entry["eps_uni"] + 1 / 255
    assert (out / "report.html").exists()
