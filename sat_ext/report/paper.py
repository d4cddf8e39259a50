"""The published points of Mummadi, Brox and Metzen (ICCV 2019), from `paper.csv`."""

import csv
import re
from importlib.resources import files
from typing import NamedTuple

from sat_ext.class_names import imagenet_classes
from sat_ext.report.runs import Result
from sat_ext.units import GREY_LEVELS


class Point(NamedTuple):
    """Radii are in grey levels. The undefended model has zeros for its first three."""

    sigma: float
    sharedness: int
    eps: float
    quality: float
    robustness: float


def paper_points(result: Result) -> list[Point]:
    """Those for the result's data, if it was asked the paper's question: 75% error, untargeted."""
    attack = result.entry.rate == 0.75 and result.attack
    if not attack or attack.targeted or attack.mask or attack.unit != GREY_LEVELS:
        return []
    lines = (files("sat_ext.report") / "paper.csv").read_text("utf-8").splitlines()
    wanted = _paper_data(result)
    return [
        Point(float(sigma), int(sharedness), float(eps), float(percent) / 100, float(levels))
        for data, sigma, sharedness, eps, percent, levels in csv.reader(
            line for line in lines if not line.startswith("#")
        )
        if data == wanted
    ]


def _paper_data(result: Result) -> str | None:
    names, shape = result.run.data.class_names, tuple(result.run.data.shape)
    if set(names) == set(imagenet_classes(subset=True)) and min(shape[1:]) > 64:
        return "imagenet200"  # Tiny ImageNet has these classes too, in 64 pixels.
    cifar = re.fullmatch("cifar[-_ ]?10", result.run.data.name, re.IGNORECASE)
    return "cifar10" if cifar and len(names) == 10 and shape == (3, 32, 32) else None
