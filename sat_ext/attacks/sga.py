"""Stochastic gradient aggregation (Liu et al. 2023)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.pgd import PgdSettings, Steps
from sat_ext.attacks.problem import Problem
from sat_ext.runtime.model import rows_of
from sat_ext.threats import Ball

_EPOCHS, _EPOCH_IMAGES = 20, 10_000
_FEWEST_OUTER_STEPS = 40


@dataclass(frozen=True)
class Sga(Method):
    """Inner steps on minibatches look ahead; one outer step follows the sum of their gradients.

    By default it makes 20 passes over at most 10,000 images. Under a `budget` too small for 40
    outer steps the outer batch shrinks, since ten steps only just reach the edge of the ball.
    """

    name: ClassVar[str] = "sga"
    counts: ClassVar = {"outer_batch": 1, "inner_batch": 1, "passes": 1}

    outer_batch: int = 250
    inner_batch: int = 10
    passes: int = 4
    step: float = 0.1
    """The size of every step, as a share of the radius."""
    cap: float | None = 9.0

    def work(self, problem: Problem) -> float:
        images = (problem.batches.source.count or _EPOCH_IMAGES) * problem.ranks.world
        return self.budget or _EPOCHS * min(images, _EPOCH_IMAGES) * self.passes

    def fit(self, problem: Problem, ball: Ball, hints: Hints) -> Tensor:
        radius = ball.radius
        own = radius.new_full((), problem.batches.source.count or _EPOCH_IMAGES)
        usual = _EPOCHS * min(int(problem.ranks.sum(own)), _EPOCH_IMAGES) * self.passes
        budget = self.budget or usual
        problem.cut_short |= budget < usual / 2
        outer = min(self.outer_batch, budget // (self.passes * _FEWEST_OUTER_STEPS))
        batches = max(outer // self.inner_batch, 1)
        batch = math.ceil(self.inner_batch / problem.ranks.world)
        objective = problem.task.objective(self.cap, until_fooled=True)
        settings = problem.on_all_ranks(PgdSettings(objective, batch, batches))
        size = self.step * radius
        steps = Steps(size.expand(batches, *size.shape), radius.new_ones(batches))

        delta = problem.origin(ball)
        for _ in range(max(budget // (batches * self.inner_batch * self.passes), 1)):
            drawn = problem.batches.draw(batches * batch)
            inner, total = delta, torch.zeros_like(delta)
            for _ in range(self.passes):
                x, y = rows_of(drawn, torch.randperm(batches * batch, device=delta.device))
                inner, total = problem.pgd(settings, ball, steps, inner, x, (y,), total)
            ball.step_(delta, total, size)
        return delta
