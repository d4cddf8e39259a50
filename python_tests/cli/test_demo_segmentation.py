"""`sat-ext demo --task segmentation`, on a few scenes."""

from dataclasses import replace

import numpy as np

from sat_ext import demo
from sat_ext.cli import main
from sat_ext.data.scenes import fashion_scenes
from sat_ext.report import load


def test_every_model_is_attacked_towards_one_training_scene(tmp_path, monkeypatch, capsys):
    scenes = fashion_scenes(16, 4)
    monkeypatch.setattr(demo, "fashion_scenes", lambda: scenes)
    full = demo.segmentation()
    brief = {name: replace(settings, epochs=1) for name, settings in full.defenses.items()}
    plan = replace(full.plan, method="spgd", budget=2, analyses=False)
    small = replace(full, model="small-fcn:2", defenses=brief, plan=plan)
    monkeypatch.setattr(demo, "segmentation", lambda: small)
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--task", "segmentation"]) == 0
    assert "mean IoU" in capsys.readouterr().out
    results = load("runs/demo-segmentation")
    assert [result.label for result in results] == ["undefended", "adversarial", "shared"]
    for result in results:
        np.testing.assert_array_equal(result.examples.target, scenes.train.labels[0])
    assert (tmp_path / "runs/demo-segmentation/report-figures/segmentation-panel.png").exists()
