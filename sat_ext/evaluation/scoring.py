"""Scoring the user's own model, unchanged, with or without a perturbation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sat_ext.attacks.heap import HeapAdversary
from sat_ext.attacks.perturbation import Perturbation
from sat_ext.data.sources import Data, Source
from sat_ext.evaluation.scores import Scores, Tally
from sat_ext.ops.arguments import ignored_label
from sat_ext.runtime import ranks
from sat_ext.runtime.labels import LabelRange, as_labels
from sat_ext.runtime.model import device_of, fit_to_labels, infer, unwrap
from sat_ext.runtime.pixels import PixelSpace, Statistic


def evaluate(
    model: nn.Module,
    data: Data,
    perturbation: Perturbation | HeapAdversary | None = None,
    *,
    bounds: Sequence[float] | None = None,
    mean: Statistic = None,
    std: Statistic = None,
    ignore_index: int | None = None,
    across_ranks: bool = False,
) -> Scores:
    """Score `model` on every image of `data`, clean or perturbed.

    Args:
        data: `(x, y)`, a `Dataset` or a `DataLoader` that the perturbation was not fitted to.
        perturbation: A universal one, or a `HeapAdversary` to attack each batch afresh.
        bounds, mean, std: The pixel space of `data`, if it is not the perturbation's own.
        ignore_index, across_ranks: As in `universal_attack`.
    """
    if not (bounds is None and mean is None and std is None) and perturbation is not None:
        if not isinstance(perturbation, Perturbation):
            raise ValueError("give bounds, mean and std to the HeapAdversary, not to evaluate")
        space = PixelSpace.of(bounds or perturbation.space.bounds, mean, std)
        perturbation = perturbation.into(space)
    return Scorer(model, data, ignore_index, across_ranks)(perturbation)


class Scorer:
    """Scores many perturbations on one data set."""

    def __init__(
        self, model: nn.Module, data: Data, ignore_index: int | None, across_ranks: bool
    ) -> None:
        self.model, self.ignore_index = unwrap(model), ignore_index
        self.across_ranks = across_ranks
        shard = (ranks.rank(), ranks.world_size()) if across_ranks else (0, 1)
        self.source = Source(data, device_of(self.model, data), shard)
        self._clean: dict[tuple[int, torch.Size | None], tuple[Tensor, int]] = {}

    def __call__(self, perturbation: Perturbation | HeapAdversary | None = None) -> Scores:
        perturb, target, multiple = _applier(perturbation, self.source.device)
        tally: Tally | None = None
        for number, (x, y) in enumerate(self.source.batches(multiple)):
            if not x.is_floating_point():
                raise TypeError(f"images must be floating point, not {x.dtype}: divide by 255")
            y = None if y is None else as_labels(y, x)
            size = y.shape[1:] if y is not None else None if target is None else target.shape
            clean, classes = self._predict_clean(x, size, number if multiple == 1 else None)
            for labels in (y, target):
                if labels is not None:
                    LabelRange.of(labels, self.ignore_index).check(classes)
            found = clean
            if perturb is not None:
                found, _ = self._predict(perturb(x, clean if y is None else y), size)
            tally = tally or Tally(classes, ignored_label(self.ignore_index, classes), x.device)
            tally.add(found, clean, y, target)
        assert tally is not None
        if self.across_ranks:
            tally.sum_over_ranks()
        return tally.scores(self.source.labelled, target is not None)

    def _predict(self, x: Tensor, size: torch.Size | None) -> tuple[Tensor, int]:
        logits = infer(self.model, x)
        if size is not None:
            logits = fit_to_labels(logits, size)
        best = logits.max(1)
        if best.values.isnan().any():  # It would count as a prediction of class 0.
            raise ValueError("the model returned NaN: check its weights, and the images")
        return best.indices, logits.shape[1]

    def _predict_clean(
        self, x: Tensor, size: torch.Size | None, number: int | None
    ) -> tuple[Tensor, int]:
        # Only data in memory is sure to come back the same.
        if number is None or self.source.count is None:
            return self._predict(x, size)
        if (number, size) not in self._clean:
            predictions, classes = self._predict(x, size)
            self._clean[number, size] = predictions.int(), classes
        predictions, classes = self._clean[number, size]
        return predictions.long(), classes


def _applier(
    perturbation: Perturbation | HeapAdversary | None, device: torch.device
) -> tuple[Callable[[Tensor, Tensor], Tensor] | None, Tensor | None, int]:
    """How to perturb a labelled batch, the target, and what batch sizes must be multiples of."""
    if perturbation is None:
        return None, None, 1
    if isinstance(perturbation, HeapAdversary):
        return perturbation, None, perturbation.sharedness
    if not isinstance(perturbation, Perturbation):
        kind = type(perturbation).__name__
        raise TypeError(f"expected a Perturbation or a HeapAdversary, not {kind}")
    universal = perturbation.to(device)
    return lambda x, _: universal(x), universal.target, 1
