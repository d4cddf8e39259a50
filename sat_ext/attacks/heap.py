"""The heap adversary: PGD with one perturbation for each heap of images."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.accelerator import Execution, is_capturing
from sat_ext.attacks.pgd import Pgd, PgdSettings, Steps, moved
from sat_ext.attacks.straight_through import rounds
from sat_ext.runtime import ranks
from sat_ext.runtime.model import infer, unwrap
from sat_ext.runtime.pixels import PixelSpace, Statistic
from sat_ext.runtime.transfer import to_lists
from sat_ext.tasks import PAPER_CAP, Task, as_task
from sat_ext.threats import Ball, Threat, as_threat

NO_GRADIENT = (
    "the attack did not work: the model gives it no gradient on most images, as when it "
    "detaches its input or runs outside torch, or its logits are huge"
)


class HeapAdversary:
    """`adversary(x, y)` returns `x` with one perturbation for each `sharedness` consecutive images.

    With `sharedness=1` it is ordinary PGD. Without `y`, the model's own clean output stands in.
    Keep the object between batches: its first call prepares the model. Its numeric attributes may
    be changed between calls.

    Args:
        model: It runs in eval mode, and is left as it was.
        eps: The radius in pixel units, short for `threat=Linf(eps)`.
        sharedness: How many images share a perturbation. The last heap may be short.
        steps: How many gradient steps are taken.
        threat: What may be done to an image, such as `L2(1.0)`.
        task: What the model is for; by default classification or segmentation.
        step_size: The length of a step in pixel units; `2 * eps / steps` by default.
        cap: The cross-entropy at which an image or pixel stops counting; None for no cap.
        random_start: Start at a random point of the ball, not at zero.
        bounds, mean, std: The images are `(pixel - mean) / std`, with pixels within `bounds`.
        ignore_index: The label that is left out; 255 by default, unless that is a class.
        across_ranks: Cut heaps from the batches of all ranks end to end. All ranks must then call
            it together, with batches of one size.
        fast: False runs the model as it is: no rewriting, lower precision or CUDA graph.
    """

    def __init__(
        self,
        model: nn.Module,
        eps: float | None = None,
        sharedness: int = 1,
        steps: int = 4,
        *,
        threat: Threat | None = None,
        task: Task | None = None,
        step_size: float | None = None,
        cap: float | None = PAPER_CAP,
        random_start: bool = True,
        bounds: Sequence[float] = (0.0, 1.0),
        mean: Statistic = None,
        std: Statistic = None,
        ignore_index: int | None = None,
        across_ranks: bool = False,
        fast: bool = True,
    ) -> None:
        self.threat, self.task = as_threat(eps, threat), as_task(task, ignore_index, unwrap(model))
        self.sharedness, self.steps, self.step_size = sharedness, steps, step_size
        self.cap, self.random_start, self.across_ranks = cap, random_start, across_ranks
        self.space = PixelSpace.of(bounds, mean, std)
        self.has_gradients: bool | None = None
        """False while the model has given the attack nothing to follow; None before a call."""
        self._pgd = Pgd(model, self.task, fast)
        self._check_settings()

    @property
    def eps(self) -> float:
        return self.threat.eps

    @eps.setter
    def eps(self, eps: float) -> None:
        self.threat = self.threat.sized(eps)

    @property
    def execution(self) -> Execution | None:
        """Which path the last call took, and why."""
        return self._pgd.accelerator.execution

    def __call__(self, x: Tensor, y: Any = None) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(x, y)
        x, task = x.detach(), self.task
        y = None if y is None else task.labels(y, x)
        summary = None
        if not is_capturing(x):
            extremes = self.space.summarise(x)
            pixels, summary = to_lists(extremes, None if y is None else task.summarise(y))
            self.space.check_range(pixels, x.dtype)
        if len(x) == 0:
            return x.clone()
        return self.perturb(x, y, summary)

    def perturb(self, x: Tensor, target: Any, summary: list[float] | None = None) -> Tensor:
        """The attack alone, for a caller who has checked `x` and has the task's own `target`."""
        self._check_settings(x.shape[1:])
        target = self.task.predict(self._output(x)) if target is None else target
        # A heap that crosses ranks is cut into equal parts that do not.
        spread = self.across_ranks and ranks.world_size() > 1
        part = math.gcd(len(x), self.sharedness) if spread else self.sharedness
        parts = self.sharedness // part
        reduce = partial(ranks.sum_parts, parts=parts) if parts > 1 else None
        settings = PgdSettings(self.task.objective(self.cap), part, reduce=reduce)
        ball = self.threat.ball(self.space, x)
        size = 2 * self.eps / self.steps if self.step_size is None else self.step_size
        steps = Steps(ball.radius.new_full((self.steps, *ball.radius.shape), size))
        start = self._start(ball, len(x), part, spread)
        delta, _ = self._pgd(settings, ball, steps, start, x, (target,), summary=summary)
        x_adv = ball.apply(x, delta, part)
        if not (self.has_gradients or is_capturing(x)) and size and self.eps:
            self._check_gradients(x_adv, target, moved(delta, start), part)
            if not self.has_gradients:
                if not self._pgd.straight_through and rounds(self._pgd.accelerator.model, x[:2]):
                    self._pgd = self._pgd.through_rounding()
                    if not spread:  # The other ranks may not join a second attempt.
                        return self.perturb(x, target)
                warnings.warn(NO_GRADIENT, stacklevel=3)
        return x_adv

    def _start(self, ball: Ball, images: int, part: int, spread: bool) -> Tensor:
        rows = math.ceil(images / part)
        if not (self.random_start and spread):
            return ball.start(rows) if self.random_start else ball.zeros(rows)
        # The ranks' seeds may differ, but a heap has one start.
        start = ball.start(math.ceil(images * ranks.world_size() / self.sharedness))
        parts = self.sharedness // part
        start = ranks.from_first_rank(start) if parts > 1 else start
        return ball.zeros(rows).copy_(ranks.own_rows(start, parts, rows))

    def _check_gradients(self, x_adv: Tensor, target: Any, changed: Tensor, part: int) -> None:
        """An image that is fooled already, past the cap or void rightly has no gradient."""
        self.has_gradients = bool(changed.float().mean() >= 0.5)
        if not self.has_gradients:
            output = self._output(x_adv)
            count = self.task.count(output, target)
            held = 2 * self.task.success(output, target) < count
            if self.cap is not None and self.task.classes(output):
                held &= self.task.loss(output, target) < self.cap * count
            stuck = held & ~changed.repeat_interleave(part)[: len(held)]
            self.has_gradients = bool(2 * stuck.sum() <= held.sum())

    def _output(self, x: Tensor) -> Any:
        return infer(self._pgd.accelerator.model, x, self.task.read)

    def _check_settings(self, shape: Sequence[int] | None = None) -> None:
        self.threat.check(self.space, shape)
        if self.step_size is not None:
            self.threat.sized(self.step_size).check(self.space, shape, "step_size")
        require_counts(sharedness=self.sharedness or 0, steps=self.steps or 0)
        if self.cap is not None and not self.cap > 0:
            raise ValueError(f"cap must be positive or None, not {self.cap}")


def require_counts(**counts: int | None) -> None:
    """Refuse a count that is given, but is not a positive whole number."""
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
