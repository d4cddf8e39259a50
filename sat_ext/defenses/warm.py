"""Our own defense: a pool of lasting, targeted perturbations on a share of each batch."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sat_ext.attacks.heap import require_counts
from sat_ext.attacks.pgd import Pgd, PgdSettings, Steps
from sat_ext.defenses.criterion import Criterion
from sat_ext.runtime.model import rows_of
from sat_ext.threats import Ball

# A model that meets only one large radius learns to spot those images, and falls to smaller ones.
_LEAST_RADIUS = 0.35
# Without momentum the pool stays noisy, and misses the smooth patterns that a long attack finds.
_MOMENTUM = 0.7


class WarmAdversarialLoss(Criterion):
    """`criterion(x, y).backward()` in place of `cross_entropy(model(x), y).backward()`.

    A few perturbations of the pool at a time get a random radius, and a step towards their target
    class on the heap that they then perturb. The model sees each image once. Under a task with its
    own loss they have no targets, and climb that loss.

    Args:
        eps: About the radius that the model should withstand, in pixel units.
        sharedness: How many images share a perturbation; an eighth of the batch by default.
        sigma: The share of the batch that is perturbed, rounded to whole heaps.
        steps, step_size: How far a perturbation moves when it is drawn; by default `eps / 2` once.
        pool_size: How many perturbations are kept; by default two for each class, or else 16.
        classes: How many of the model's classes, from the first, are aimed at; all by default.
        **options: Those of `Criterion`, such as `threat`, `mean` and `std`.
    """

    command_defaults: ClassVar = {"eps": 44 / 255}

    def __init__(
        self,
        model: nn.Module,
        eps: float | None = None,
        sharedness: int | None = None,
        sigma: float = 0.375,
        *,
        steps: int = 1,
        step_size: float | None = None,
        pool_size: int | None = None,
        classes: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, eps, sigma, **options)
        require_counts(sharedness=sharedness, steps=steps, pool_size=pool_size, classes=classes)
        if step_size is not None:
            self.threat.sized(step_size).check(self.space, None, "step_size")
        self.sharedness, self.steps, self.step_size = sharedness, steps, step_size
        self.pool_size, self.classes = pool_size, classes
        self.pool, self.momentum = nn.Buffer(torch.empty(0)), nn.Buffer(torch.empty(0))
        task: Any = self.task
        aimed = replace(task, targeted=True) if task.is_cross_entropy else task
        self._pgd = Pgd(model, aimed, self.fast)

    @classmethod
    def defaults(cls, batch_size: int) -> dict[str, Any]:
        return super().defaults(batch_size) | {"sharedness": max(batch_size // 8, 1)}

    @property
    def shares(self) -> tuple[float, float]:
        return (0.0, 1.0) if self.sigma else (1.0, 0.0)  # `perturb` returns the mixture itself.

    def perturb(self, x: Tensor, y: Any, ball: Ball) -> Tensor:
        classes = 0
        if self.task.is_cross_entropy:
            classes = self.classes = self.classes or self.infer(x[:2]).shape[1]
        # Every heap spans all ranks, so their pools stay equal.
        sharedness = self.sharedness or max(len(x) * self.ranks.world // 8, 1)
        part = min(math.ceil(sharedness / self.ranks.world), len(x))
        heaps = min(max(round(self.sigma * len(x) / part), 1), len(x) // part)
        size = len(self.pool) or self.pool_size or max(2 * classes or 16, heaps)
        if heaps > size and not len(self.pool):
            raise ValueError(f"pool_size {size} is too small for {heaps} heaps a batch")
        heaps = min(heaps, size)  # A ragged last batch may fall into more and smaller heaps.
        pool, momentum = self.recall("pool", size, x, ball), self.recall("momentum", size, x)

        rows = self.ranks.broadcast(torch.rand(size, device=x.device).topk(heaps).indices)
        scale = pool.new_empty(heaps, *[1] * (x.ndim - 1)).uniform_(_LEAST_RADIUS, 1)
        scale = self.ranks.broadcast(scale)
        ball = ball.with_radius(scale * ball.radius)
        step = self.threat.eps / 2 if self.step_size is None else self.step_size
        sizes = (scale * step).expand(self.steps, *scale.shape)
        y = rows_of(y, slice(heaps * part))
        if classes:
            shape = y.shape[1 + y.is_floating_point() :]
            targets = (rows * classes // size).view(-1, 1, *[1] * len(shape))
            y = targets.expand(-1, part, *shape).flatten(0, 1)
        reduce = self.ranks.sum if self.ranks.world > 1 else None
        delta, total = self._pgd(
            PgdSettings(self._pgd.task.objective(), part, follows_sum=True, reduce=reduce),
            ball,
            Steps(sizes, pool.new_full((self.steps,), _MOMENTUM)),
            pool[rows] * scale,
            x[: heaps * part],
            (y,),
            momentum[rows],
        )
        self.on_backward(lambda: pool.index_copy_(0, rows, delta / scale))
        self.on_backward(lambda: momentum.index_copy_(0, rows, total))
        mixed = x.clone()
        mixed[: heaps * part] = ball.apply(x[: heaps * part], delta, part)
        return mixed
