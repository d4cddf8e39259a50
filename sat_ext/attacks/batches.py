"""The images that a universal attack fits to, each with the target that its task needs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sat_ext.data.digests import digests
from sat_ext.data.sources import Source
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.runtime.ranks import Ranks
from sat_ext.runtime.transfer import to_lists
from sat_ext.tasks import Task

# Unlabelled data up to this size is labelled once; any larger, each time that it is drawn.
_LABELLED_ONCE = 4096
_VALIDATION_ELEMENTS = 1 << 25


class Batches:
    """Draws this rank's batches, checks them, and remembers every image that it has handed out.

    `output` is the model's for a few images. Without labels or a `target`, `predict` labels them.
    """

    def __init__(
        self,
        source: Source,
        space: PixelSpace,
        ranks: Ranks,
        task: Task,
        output: Any,
        target: Tensor | None,
        predict: Callable[[Tensor], Any],
    ) -> None:
        self.source, self._space, self._ranks, self._task = source, space, ranks, task
        self._output, self._target, self._predict = output, target, predict
        self._validation: tuple[Tensor, Any] | None = None
        self._seen = [torch.empty(0, dtype=torch.int64, device=source.device)]
        self.predicts_labels = target is None and not source.labelled
        """Whether the model's own predictions stand in for labels."""
        few = (source.count or math.inf) <= _LABELLED_ONCE
        if self.predicts_labels and few and isinstance(output, Tensor):
            source.label(predict)
        elif target is None and source.labelled:
            self._require_labels()

    def draw(self, count: int) -> tuple[Tensor, Any]:
        """The next `count` images, with the labels to move from or the target to reach."""
        return self._noted(*self.source.draw(count))

    def sweep(self, count: int) -> Iterator[tuple[Tensor, Any]]:
        """`count` images in small batches: each one once, if that is how many there are."""
        if count == self.source.count:
            return (self._noted(*batch) for batch in self.source.batches())
        size = max((1 << 20) // self.source.example.numel(), 1)
        return (self.draw(min(size, count - first)) for first in range(0, count, size))

    def validation(self, images: int = 128) -> tuple[Tensor, Any]:
        """The images on which candidates are compared. The first call sets them aside."""
        if self._validation is None:
            images = min(images, _VALIDATION_ELEMENTS // self.source.example.numel())
            self._validation = self._noted(
                *self.source.hold_out(max(images // self._ranks.world, 1))
            )
        return self._validation

    def fitted_on(self) -> Tensor:
        """The digests of the images that any rank has drawn or set aside so far."""
        self._seen = [torch.cat(self._seen).unique()]
        return self._ranks.gather(self._seen[0].cpu())

    def labelled(self, x: Tensor, y: Any) -> tuple[Tensor, Any]:
        """A batch of the source as the task takes it, checked with one wait for a GPU."""
        extremes, summary = self._space.summarise(x), None
        if self._target is not None:
            y = self._target.expand(len(x), *self._target.shape)
        elif y is not None and not self.predicts_labels:
            summary = self._task.summarise(y := self._task.labels(y, x))
        pixels, labels = to_lists(extremes, summary)
        self._space.check_range(pixels, x.dtype)
        self._task.check(labels, self._output)
        return x, self._predict(x) if y is None else y

    def _noted(self, x: Tensor, y: Any) -> tuple[Tensor, Any]:
        batch = self.labelled(x, y)
        self._seen.append(digests(x, self._space))
        return batch

    def _require_labels(self) -> None:
        """Void has no gradient, so any perturbation would pass for the best."""
        targets = (self._task.labels(y, x) for x, y in self.source.batches())
        counts = (torch.as_tensor(self._task.count(self._output, y)) for y in targets)
        counted = any(bool(count.any()) for count in counts)
        if not self._ranks.sum(self._seen[0].new_full((), counted)):
            raise ValueError("every label is void, so there is nothing to attack")
