"""Scoring the user's own model, unchanged, with or without a perturbation."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sat_ext.accelerator import in_passes, joined
from sat_ext.attacks import HeapAdversary, Perturbation
from sat_ext.attacks.heap import NO_GRADIENT
from sat_ext.data.digests import digests
from sat_ext.data.sources import Data, Source
from sat_ext.evaluation.overlap import not_learnt
from sat_ext.evaluation.scores import Scores, Tally
from sat_ext.runtime import meter
from sat_ext.runtime.model import device_of, infer, unwrap
from sat_ext.runtime.pixels import PixelSpace, Statistic
from sat_ext.runtime.randomness import RepeatedDraws
from sat_ext.runtime.ranks import Ranks
from sat_ext.runtime.transfer import to_lists
from sat_ext.tasks import Task, as_task

# A random model may draw once for a whole batch, as a random resize does. A score over a few
# large batches would then be that of a few lucky draws.
_IMAGES_A_DRAW = 4
RANDOM = (
    "The model draws random numbers in eval mode, as when dropout is left on. Each image was "
    "scored under the same draws with and without the perturbation, so that is no fooling."
)


def evaluate(
    model: nn.Module,
    data: Data,
    perturbation: Perturbation | HeapAdversary | None = None,
    *,
    task: Task | None = None,
    bounds: Sequence[float] | None = None,
    mean: Statistic = None,
    std: Statistic = None,
    ignore_index: int | None = None,
    across_ranks: bool = False,
) -> Scores:
    """Score `model` on `data`, clean or perturbed.

    Args:
        data: `(x, y)`, a `Dataset` or a `DataLoader`. Images that the perturbation was fitted
            on are left out, and counted in `left_out`.
        perturbation: A universal one, or a `HeapAdversary` to attack each batch afresh.
        bounds, mean, std: The pixel space of `data`, if it is neither [0, 1] nor the
            perturbation's own.
        task, ignore_index, across_ranks: As in `universal_attack`.
    """
    if not isinstance(perturbation, Perturbation | HeapAdversary | None):
        kind = type(perturbation).__name__
        raise TypeError(f"expected a Perturbation or a HeapAdversary, not {kind}")
    space = PixelSpace() if perturbation is None else perturbation.space
    if not (bounds is None and mean is None and std is None):
        if isinstance(perturbation, HeapAdversary):
            raise ValueError("give bounds, mean and std to the HeapAdversary, not to evaluate")
        space = PixelSpace.of(bounds or space.bounds, mean, std)
        perturbation = perturbation and perturbation.into(space)
    if task is None and isinstance(perturbation, HeapAdversary):
        task = perturbation.task
    task = as_task(task, ignore_index, unwrap(model))
    scorer = Scorer(model, data, task, space, across_ranks)
    scores = scorer(perturbation)
    if scores.left_out:
        warnings.warn(f"left out {scores.left_out:,} images that it was fitted on", stacklevel=2)
    if scorer.draws.noticed:
        warnings.warn(RANDOM, stacklevel=2)
    return scores


class Scorer:
    """Scores many perturbations on one data set, waiting for a GPU once a batch."""

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        task: Task,
        space: PixelSpace = PixelSpace(),  # noqa: B008 (it is frozen)
        across_ranks: bool = False,
    ) -> None:
        self.model, self.task, self.space = unwrap(model), task, space
        self.ranks = ranks = Ranks.of(across_ranks)
        data = not_learnt(model, data)
        self.source = Source(data, device_of(self.model, data), (ranks.rank, ranks.world))
        self.draws = RepeatedDraws(self.source.device)
        self._predictions: dict[Any, tuple[Tensor, torch.dtype]] = {}

    def success_rate(self, perturbation: Perturbation) -> float:
        """With labels or a target, this alone needs no pass over the clean images."""
        fooling = not self.source.labelled and perturbation.target is None
        return self(perturbation, compare=fooling).success_rate

    def __call__(
        self, attack: Perturbation | HeapAdversary | None = None, compare: bool = True
    ) -> Scores:
        adversary = attack if isinstance(attack, HeapAdversary) else None
        universal = attack.to(self.source.device) if isinstance(attack, Perturbation) else None
        fitted = None if universal is None else universal.fitted_on
        fitted = fitted.sort().values if fitted is not None and len(fitted) else None
        tally: Tally | None = None
        for number, (x, y) in enumerate(self.source.batches(getattr(attack, "sharedness", 1))):
            extremes, task = self.space.summarise(x), self.task
            y = None if y is None else task.labels(y, x)
            x_adv = universal.apply(x) if universal else adversary.perturb(x, y) if adversary else x
            x_adv = x if universal and not universal.eps else x_adv
            output = self._output(x_adv, number)
            tally = tally or self._tally(x, output, x_adv is x, universal)

            pixels, labels, nan = to_lists(
                extremes, None if y is None else task.summarise(y), _has_nan(output)
            )
            self.space.check_range(pixels, x.dtype)
            task.check(labels, output)
            if any(nan):  # It would count as a prediction of class 0.
                raise ValueError("the model returned NaN: check its weights, and the images")

            size = y if y is not None or tally.target is None else tally.target[None]
            output = output if size is None else task.aligned(output, size)
            key = None if adversary or not compare else (number, tally.target is None)
            known = output if x_adv is x or not compare else None
            clean = self._predict(x, number, size, key, known)
            tally.add(output, clean, y, self._unseen(x, fitted))
        if adversary and adversary.has_gradients is False:
            raise ValueError(NO_GRADIENT)
        assert tally is not None
        return tally.scores(self.ranks)

    def _tally(self, x: Tensor, output: Any, clean: bool, universal: Perturbation | None) -> Tally:
        few = x[: 16 if x[0].numel() < 1 << 16 else 1]
        task = self.task.for_output(*((output, x) if clean else (self._output(few, 0), few)))
        target = None
        if universal is not None and universal.target is not None:
            task, target = task.aimed(universal.target, output, x)
        return Tally(task, self.source.labelled, target)

    def _output(self, x: Tensor, number: int) -> Any:
        meter.spend(meter.FORWARD * len(x))
        run = partial(in_passes, partial(infer, self.model, read=self.task.read))

        def outputs() -> Any:
            parts = x.split(_IMAGES_A_DRAW) if self.draws.noticed else [x]
            return joined([run(part) for part in parts])

        return self.draws.run(number, outputs)

    def _unseen(self, x: Tensor, fitted: Tensor | None) -> Tensor:
        if fitted is None:
            return x.new_ones(len(x), dtype=torch.bool)
        own = digests(x, self.space)  # Looked up by bisection, since `isin` would wait for a GPU.
        return fitted[torch.searchsorted(fitted, own).clamp(max=len(fitted) - 1)] != own

    def _predict(self, x: Tensor, number: int, size: Any, key: Any, output: Any) -> Any:
        """The prediction for the clean images, whose `output` may be known already."""
        if key in self._predictions:
            return self._predictions[key][0].to(self._predictions[key][1])
        if output is None:
            output = self._output(x, number)
        clean = self.task.predict(output if size is None else self.task.aligned(output, size))
        # Only data in memory is sure to come back the same.
        if key and self.source.count and isinstance(clean, Tensor) and clean.numel() <= x.numel():
            self._predictions[key] = (
                clean.int() if clean.dtype == torch.int64 else clean,
                clean.dtype,
            )
        return clean


def _has_nan(output: Any) -> Tensor | None:
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.numel()]
    return torch.stack([tensor.max().isnan() for tensor in tensors]) if tensors else None
