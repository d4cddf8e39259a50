"""Scores, and how they follow from predictions."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.runtime import ranks

_Z95 = 1.959964


@dataclass(frozen=True)
class Scores:
    """Fractions of the images, or of the pixels that are not void. None without labels."""

    images: int
    accuracy: float | None
    clean_accuracy: float | None
    fooling_rate: float
    """Predictions that the perturbation changed, whether they were right or not."""
    target_rate: float | None
    """Agreement with the perturbation's target."""
    success_rate: float
    """What an attack is after: `target_rate`, or else `error_rate`, or else `fooling_rate`."""
    interval: tuple[float, float]
    """95% confidence for `success_rate`, with images, not pixels, as the independent draws."""
    mean_iou: float | None
    class_iou: tuple[float | None, ...] = field(repr=False)
    """None for a class that is neither labelled nor predicted; the mean leaves those out."""
    predicted: tuple[int, ...] = field(repr=False)
    """How often each class was predicted."""

    @property
    def error_rate(self) -> float | None:
        return None if self.accuracy is None else 1 - self.accuracy

    @property
    def entropy(self) -> float:
        """Of the predicted classes, in bits. It is near 0 when an attack makes one class win."""
        total = sum(self.predicted)
        return sum(n / total * math.log2(total / n) for n in self.predicted if n)

    def to_json(self) -> dict[str, Any]:
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return fields | {"error_rate": self.error_rate, "entropy": self.entropy}


class Tally:
    """Sums over batches, from which all the scores follow."""

    def __init__(self, classes: int, void: int, device: torch.device) -> None:
        self.classes, self.void = classes, void
        # The confusion matrix's diagonal, row sums and column sums; whole, it can be huge.
        self.confusion = torch.zeros(3, classes, dtype=torch.int64)
        self.counts = torch.zeros(3, dtype=torch.int64)
        # Over the images, the products of (successes, labels that count) with each other and 1.
        self.moments = torch.zeros(3, 3, dtype=torch.float64)
        self.device = device

    def add(self, found: Tensor, clean: Tensor, y: Tensor | None, target: Tensor | None) -> None:
        truth = clean if y is None else y
        counted = truth != self.void
        right = (found == truth) & counted
        for row, labels in enumerate((truth[right], truth[counted], found[counted])):
            self.confusion[row] += labels.bincount(minlength=self.classes).cpu()
        changed, clean_right = ((found != clean) & counted), ((clean == truth) & counted)
        self.counts += torch.tensor([len(found), int(changed.sum()), int(clean_right.sum())])

        success = counted & ~right
        if target is not None:
            target = _resized(target, found.shape[1:]).expand_as(found)
            counted = target != self.void
            success = (found == target) & counted
        per_image = [t.reshape(len(found), -1).sum(1).cpu() for t in (success, counted)]
        columns = torch.stack([*per_image, per_image[1] > 0]).double()
        self.moments += columns @ columns.T

    def sum_over_ranks(self) -> None:
        for tensor in (self.confusion, self.counts, self.moments):
            tensor.copy_(ranks.sum_over_ranks(tensor.to(self.device)))

    def scores(self, labelled: bool, targeted: bool) -> Scores:
        right, labels, predicted = self.confusion.tolist()
        images, changed, clean_right = self.counts.tolist()
        total = sum(labels)
        if total == 0 or self.moments[2, 2] == 0:
            raise ValueError("every label is void, so there is nothing to score")
        unions = (a + b - both for both, a, b in zip(right, labels, predicted, strict=True))
        iou = tuple(both / n if n else None for both, n in zip(right, unions, strict=True))
        present = [value for value in iou if value is not None]
        rate, interval = _rate(self.moments)
        return Scores(
            images=images,
            accuracy=sum(right) / total if labelled else None,
            clean_accuracy=clean_right / total if labelled else None,
            fooling_rate=changed / total,
            target_rate=rate if targeted else None,
            success_rate=rate,
            interval=interval,
            mean_iou=sum(present) / len(present) if labelled else None,
            class_iou=iou if labelled else (),
            predicted=tuple(predicted),
        )


def _resized(target: Tensor, size: torch.Size) -> Tensor:
    if target.shape == size or target.ndim == 0:
        return target
    return nn.functional.interpolate(target[None, None].float(), size, mode="nearest")[0, 0].long()


def _rate(moments: Tensor) -> tuple[float, tuple[float, float]]:
    """The pooled success rate, and Wilson's interval at the sample size that its variance implies.

    With one label an image that size is the number of images.
    """
    (squares, products, successes), (_, weights, labels), (_, _, images) = moments.tolist()
    rate = successes / labels
    variance = (squares - 2 * rate * products + rate**2 * weights) / labels**2
    size = min(rate * (1 - rate) / variance, labels) if variance > 1e-15 else images
    centre = rate + _Z95**2 / (2 * size)
    half = _Z95 * math.sqrt(rate * (1 - rate) / size + (_Z95 / (2 * size)) ** 2)
    low, high = ((centre + sign * half) / (1 + _Z95**2 / size) for sign in (-1, 1))
    return rate, (max(min(low, rate), 0.0), min(max(high, rate), 1.0))
