"""A folder of photos that can be learnt only by heart, and a quick way to run commands on it."""

import numpy as np
import pytest
from PIL import Image

from sat_ext import report
from sat_ext.cli import main


@pytest.fixture
def sat(tmp_path, monkeypatch, capsys):
    """Runs a command line among `photos/`, and returns all that it printed. It draws no report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "write_report", lambda *_, **__: None)
    random = np.random.default_rng(0)
    for number in range(60):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(200, size=(8, 8), dtype=np.uint8) + 40 * (number % 2)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    quick = {
        "train": "--model small-cnn:4 --defense none --epochs 2 --batch-size 8 --no-measure",
        "attack": "--eps 0.1 --method spgd --budget 2 --no-fast",
    }

    def run(line, status=0):
        command, *words = line.split()
        given = f"--data photos {quick[command]}".split() if command in quick else []
        assert main([command, *given, *words]) == status, capsys.readouterr().err
        return "".join(capsys.readouterr())

    return run
