"""The attack benchmark reaches into the accelerator, so it is run here on tiny models."""

from dataclasses import replace

import pytest

from benchmarks.attacks.sections import SECTIONS
from benchmarks.attacks.workloads import Setup, Work

from ..toys import convnet


class Tiny(Setup):
    def pick(self, cpu, gpu):
        return 1 if isinstance(gpu, int) else super().pick(cpu, gpu)

    def resnet20(self, sharedness, *_, **__):
        return Work("tiny", convnet, *self.noise(4, (8, 8), 5), min(sharedness, 2), 2, 0.05)

    def fcn(self):
        return self.resnet20(2)

    def paper(self):
        return [self.resnet20(2)]

    def untuned(self):
        return [replace(self.resnet20(2), name="DenseNet")]


@pytest.mark.parametrize("section", ["adversary", "training", "ablation"])
def test_every_contender_does_the_same_work(device, monkeypatch, section):
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take most of the time.
    rows = list(SECTIONS[section](Tiny(device, compiles=lambda work: False)))
    losses = {row["contender"]: row["loss"] for row in rows}
    assert len(losses) >= 3
    assert losses == pytest.approx(dict.fromkeys(losses, losses["ours"]), rel=0.05)
