"""Stochastic gradient aggregation (Liu et al. 2023)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from sat_ext import ops
from sat_ext.attacks.ascent import Rule, Steps
from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.problem import Problem

_EPOCHS, _EPOCH_IMAGES = 20, 10_000
_FEWEST_OUTER_STEPS = 40


@dataclass(frozen=True)
class Sga(Method):
    """Small steps on minibatches scout ahead; one real step follows the sum of their gradients.

    By default it makes 20 passes over at most 10,000 images. Under a `budget` too small for 40
    outer steps the outer batch shrinks, since ten steps only just reach the edge of the ball.
    """

    name: ClassVar[str] = "sga"
    counts: ClassVar = {"outer_batch": 1, "inner_batch": 1, "passes": 1}

    outer_batch: int = 250
    inner_batch: int = 10
    passes: int = 4
    step: float = 0.1
    """As a share of the radius."""
    cap: float | None = 9.0

    def fit(self, problem: Problem, eps: Tensor, hints: Hints) -> Tensor:
        budget = self.budget
        if budget is None:
            count = problem.summed(eps.new_tensor(problem.source.count or _EPOCH_IMAGES))
            budget = _EPOCHS * min(int(count), _EPOCH_IMAGES) * self.passes
        outer = min(self.outer_batch, budget // (self.passes * _FEWEST_OUTER_STEPS))
        batches = max(outer // self.inner_batch, 1)
        batch = math.ceil(self.inner_batch / problem.world)
        rule = Rule(problem.cross_entropy(self.cap), problem.space, batch, batches)
        size = self.step * eps
        steps = Steps(eps, size.expand(batches, *size.shape), eps.new_ones(batches))

        delta = problem.zeros.clone()
        for _ in range(max(budget // (batches * self.inner_batch * self.passes), 1)):
            x, y = problem.draw(batches * batch)
            scout, total = delta, torch.zeros_like(delta)
            for _ in range(self.passes):
                order = torch.randperm(len(x))
                scout, total = problem.ascend(rule, steps, scout, x[order], (y[order],), total)
            ops.sign_step_(delta, total, size, eps)
        return delta
