"""S-PGD, the paper's universal attack."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.pgd import PgdSettings, Steps
from sat_ext.attacks.problem import Problem
from sat_ext.runtime.transfer import to_tensor
from sat_ext.tasks import PAPER_CAP
from sat_ext.threats import Ball

# Batch size, gamma and beta, for one label an image and for dense labels.
_DEFAULTS = {False: (16, 0.975, 4.0), True: (5, 0.99, 2.0)}


@dataclass(frozen=True)
class Spgd(Method):
    """The heap adversary with one heap, and a fresh batch at each step.

    Step k has the size `beta * eps * gamma**k / sum(gamma**j)`. A `budget` keeps the steps and
    sets the batch size.
    """

    name: ClassVar[str] = "spgd"
    many_radii: ClassVar[bool] = True
    counts: ClassVar = {"steps": 1, "batch_size": 1}

    steps: int = 200
    batch_size: int | None = None
    gamma: float | None = None
    beta: float | None = None
    momentum: float = 0.0
    cap: float | None = PAPER_CAP

    def work(self, problem: Problem) -> float:
        return self.budget or self.steps * (self.batch_size or _DEFAULTS[problem.task.dense][0])

    def fit(self, problem: Problem, ball: Ball, hints: Hints) -> Tensor:
        batch_size, gamma, beta = _DEFAULTS[problem.task.dense]
        count, radius = self.steps, ball.radius
        if self.budget is not None:
            count = min(count, self.budget)
            problem.cut_short |= self.budget < self.steps * batch_size / 2
            batch_size = round(self.budget / count)
        shares = (self.gamma or gamma) ** torch.arange(count, dtype=torch.float64, device="cpu")
        shares = to_tensor(shares * (self.beta or beta) / shares.sum(), radius)
        decays = torch.full_like(shares, self.momentum) if self.momentum else None
        steps = Steps(shares.view(-1, *[1] * radius.ndim) * radius, decays)
        objective = problem.task.objective(self.cap, until_fooled=True)
        settings = PgdSettings(objective, self.batch_size or batch_size)
        return problem.climb(settings, ball, steps, problem.ranks.broadcast(ball.start()))
