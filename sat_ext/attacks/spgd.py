"""S-PGD, the paper's universal attack."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from sat_ext.attacks.ascent import Rule, Steps
from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.objective import PAPER_CAP
from sat_ext.attacks.problem import Problem

# Batch size, gamma and beta, for one label an image and for dense labels.
_DEFAULTS = {False: (16, 0.975, 4.0), True: (5, 0.99, 2.0)}


@dataclass(frozen=True)
class Spgd(Method):
    """The heap adversary with one heap, and a fresh batch at each step.

    Step k has the size `beta * eps * gamma**k / sum(gamma**j)`. A `budget` keeps the steps and
    sets the batch size.
    """

    name: ClassVar[str] = "spgd"
    counts: ClassVar = {"steps": 1, "batch_size": 1}

    steps: int = 200
    batch_size: int | None = None
    gamma: float | None = None
    beta: float | None = None
    momentum: float = 0.0
    cap: float | None = PAPER_CAP

    def fit(self, problem: Problem, eps: Tensor, hints: Hints) -> Tensor:
        """Takes several radii at once, as heaps."""
        batch_size, gamma, beta = _DEFAULTS[problem.dense]
        count = self.steps
        if self.budget is not None:
            count = min(count, self.budget)
            batch_size = round(self.budget / count)
        shares = (self.gamma or gamma) ** torch.arange(count, dtype=torch.float64)
        shares = (shares * (self.beta or beta) / shares.sum()).to(eps)
        decays = torch.full_like(shares, self.momentum) if self.momentum else None
        steps = Steps(eps, shares.view(-1, *[1] * eps.ndim) * eps, decays)
        rule = Rule(problem.cross_entropy(self.cap), problem.space, self.batch_size or batch_size)
        start = torch.empty_like(problem.zeros.expand(len(eps), *problem.zeros.shape[1:]))
        return problem.climb(rule, steps, problem.agreed(start.uniform_(-1, 1) * eps))
