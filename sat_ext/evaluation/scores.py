"""Scores, and how they follow from predictions."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from sat_ext.runtime.ranks import Ranks
from sat_ext.runtime.transfer import to_lists
from sat_ext.tasks import Task
from sat_ext.tasks.task import per_image

_Z95 = 1.959964
_FEWEST_TO_JUDGE = 10


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Fractions of the images, or of the pixels that are not void. None where it does not apply."""

    images: int
    left_out: int = field(default=0, repr=False)
    """Further images, which do not count because the perturbation was fitted on them."""
    accuracy: float | None = None
    clean_accuracy: float | None = None
    fooling_rate: float | None
    """Predictions that the perturbation changed, whether they were right or not."""
    target_rate: float | None
    """Agreement with the perturbation's target."""
    success_rate: float
    """The task's `success`. For classes: `target_rate`, else `error_rate`, else `fooling_rate`."""
    interval: tuple[float, float]
    """95% confidence for `success_rate`, with images, not pixels, as the independent draws."""
    chance_accuracy: float | None = field(default=None, repr=False)
    """The accuracy that the same predictions would have if they were shuffled."""
    mean_iou: float | None = None
    class_iou: tuple[float | None, ...] = field(default=(), repr=False)
    """None for a class that is neither labelled nor predicted; the mean leaves those out."""
    predicted: tuple[int, ...] = field(default=(), repr=False)
    """How often each class was predicted."""

    @property
    def error_rate(self) -> float | None:
        return None if self.accuracy is None else 1 - self.accuracy

    @property
    def conclusive(self) -> bool:
        """Whether there were enough images to know the success rate within ten points."""
        return self.interval[1] - self.interval[0] <= 0.2

    @property
    def entropy(self) -> float:
        """The predicted classes' entropy in bits: near 0 when an attack makes one class win."""
        total = sum(self.predicted)
        return sum(n / total * math.log2(total / n) for n in self.predicted if n)

    def to_json(self) -> dict[str, Any]:
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return fields | {"error_rate": self.error_rate, "entropy": self.entropy}


def require_above_chance(scores: Scores) -> None:
    """Refuse a model that is evidently no better than guessing, which any attack would "fool"."""
    accuracy, chance = scores.clean_accuracy, scores.chance_accuracy
    if accuracy is None or chance is None or scores.images < _FEWEST_TO_JUDGE:
        return
    spread = 2 * math.sqrt(max(p * (1 - p) for p in (accuracy, chance)) / scores.images)
    # Both must hold: guessing explains the accuracy, and a useful model would not score so low.
    guessing = chance + min(chance / 2, (1 - chance) / 20) + spread
    if accuracy <= guessing and accuracy + spread < chance + (1 - chance) * 0.3:
        raise ValueError(
            f"the model's clean accuracy is {accuracy:.1%}, where guessing gives {chance:.1%}, so "
            "there is no robustness to measure. The usual causes are weights that were not loaded "
            "(--weights), missing normalisation (--mean, --std), another image size, and classes "
            "in another order than the model's"
        )


class Tally:
    """Sums over batches, from which all the scores follow. They stay on the device."""

    def __init__(self, task: Task, labelled: bool, target: Tensor | None) -> None:
        self.task, self.labelled, self.target = task, labelled, target
        self._sums: list[Any] = [0, 0, 0]

    def add(self, output: Any, clean: Any, y: Any, kept: Tensor) -> None:
        """Count the `kept` images of a batch, whose unperturbed prediction is `clean`."""
        goal = clean if y is None else y
        if self.target is not None:
            goal = self.target.expand(len(kept), *self.target.shape)
        successes = per_image(self.task.success(output, goal), "success") * kept
        counts = self.task.count(output, goal) * kept
        wide = torch.float32 if kept.is_mps else torch.float64
        columns = torch.stack([part.to(wide) for part in (successes, counts, counts > 0)])
        # The products of the three with each other give the rate and its variance.
        parts = (
            torch.stack([kept, ~kept]).sum(1),
            (columns[:, None] * columns).sum(2),
            self.task.tally(output, clean, y, kept),
        )
        self._sums = [total + part for total, part in zip(self._sums, parts, strict=True)]

    def scores(self, ranks: Ranks) -> Scores:
        (images, left_out), moments, tally = to_lists(*map(ranks.sum, self._sums))
        if not images:
            raise ValueError(
                "the perturbation was fitted on every one of these images: score it on others"
            )
        if moments[-1] == 0:
            raise ValueError("every label is void, so there is nothing to score")
        if not 0 <= moments[2] <= moments[5]:
            raise ValueError(
                "a task's success must lie between 0 and its count, which is 1 by default"
            )
        rate, interval = _rate(moments)
        own: Any = {"fooling_rate": None if self.labelled or self.target is not None else rate}
        return Scores(
            images=int(images),
            left_out=int(left_out),
            target_rate=None if self.target is None else rate,
            success_rate=rate,
            interval=interval,
            **own | self.task.scores(tally, self.labelled),
        )


def _rate(moments: list[float]) -> tuple[float, tuple[float, float]]:
    """The pooled success rate, and Wilson's interval at the sample size that its variance implies.

    With one label an image that size is the number of images.
    """
    squares, products, successes, _, weights, labels, _, _, images = moments
    rate = successes / labels
    variance = (squares - 2 * rate * products + rate**2 * weights) / labels**2
    size = min(rate * (1 - rate) / variance, labels) if variance > 1e-15 else images
    centre = rate + _Z95**2 / (2 * size)
    half = _Z95 * math.sqrt(rate * (1 - rate) / size + (_Z95 / (2 * size)) ** 2)
    low, high = ((centre + sign * half) / (1 + _Z95**2 / size) for sign in (-1, 1))
    return rate, (max(min(low, rate), 0.0), min(max(high, rate), 1.0))
