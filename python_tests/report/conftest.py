"""Saved runs written by hand, so that every number in a report is known."""

import json

import numpy as np
import pytest

from sat_ext.examples import EXAMPLES_FILE, Examples


def _scores(rate, predicted, labelled):
    return {
        "images": 100,
        "accuracy": 1 - rate if labelled else None,
        "success_rate": rate,
        "interval": [rate - 0.02, rate + 0.03],
        "predicted": predicted,
        "entropy": 0.5,
    }


@pytest.fixture
def entry():
    """A model that is fooled at `levels`; `trained` is (defense, s, ε). No attack if False."""

    def make(name, accuracy=0.9, levels=10, trained=None, classes=3, rate=0.75, **attack):
        made = {"name": name, "accuracy": accuracy, "mean_iou": accuracy, "eps_uni": None}
        if trained:
            defense, sharedness, eps = trained
            made["settings"] = {
                "defense": defense,
                "sharedness": sharedness,
                "sigma": 0.7,
                "eps": eps / 255,
            }
            made["history"] = [
                {"epoch": n, "loss": 2 / n, "accuracy": 0.4 * n, "mean_iou": 0.3 * n}
                for n in (1, 2)
            ]
        if levels is False:
            return made
        eps, labelled = (255 if levels is None else levels) / 255, accuracy is not None
        if rate:
            made |= {"rate": rate, "eps_uni": None if levels is None else eps}
            rungs = [{"sharedness": s, "rate": r} for s, r in ((1, 0.9), (2, 0.6), (None, 0.3))]
            made["ladder"] = {"eps": eps / 2, "images": 4, "rungs": rungs}
        made["attack"] = {
            "method": "spgd",
            "eps": eps,
            "targeted": False,
            "reliable": True,
            "notes": [],
            "scores": _scores(0.8, [0] * (classes - 2) + [80, 20], labelled),
            "clean": _scores(0.1, [1] * classes, labelled),
            "noise_rate": 0.15,
            "curve": [{"eps": eps, "rate": 0.8, "interval": [0.78, 0.83], "noise_rate": 0.15}],
        } | attack
        return made

    return make


@pytest.fixture
def run(tmp_path):
    """Writes a run's folder. Its images are all 100, and its perturbation is +eps everywhere."""

    def write(folder, *entries, names=("cat", "dog", "eel"), target=None, data=(), **more):
        data = {"name": "pets", "class_names": names, "dense": False, "shape": [3, 4, 4]} | dict(
            data
        )
        path = tmp_path / folder
        path.mkdir(parents=True, exist_ok=True)
        for number, model in enumerate(entries):
            if "attack" in model:
                model["folder"] = str(number)
                eps, shape = model["attack"]["eps"], (2, 4, 4) if data["dense"] else (2,)
                images = np.full((2, 3, 4, 4), 100, np.uint8)
                delta = np.full((3, 4, 4), eps, np.float16)
                labels, found = np.zeros(shape, np.int32), np.ones(shape, np.int32)
                found[1] = 0
                Examples(
                    images=images,
                    perturbed=images + min(round(eps * 255), 155),
                    clean_predictions=labels,
                    predictions=found,
                    delta=delta,
                    radii=np.array([eps]),
                    deltas=delta[None],
                    labels=None if model["accuracy"] is None else labels,
                    target=None if target is None else np.array(target, np.int32),
                ).save(path / str(number) / EXAMPLES_FILE)
        results = {"format_version": 1, "command": "test", "data": data, "models": entries, **more}
        (path / "results.json").write_text(json.dumps(results))
        return path

    return write
