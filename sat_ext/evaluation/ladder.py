"""Between one perturbation for all images and one for each: the risk at every sharedness."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.attacks import Perturbation, PgdSettings, Problem, Steps
from sat_ext.attacks.heap import NO_GRADIENT
from sat_ext.attacks.masking import mend_gradients
from sat_ext.data.sources import Data
from sat_ext.evaluation.overlap import not_learnt
from sat_ext.runtime.model import unwrap
from sat_ext.runtime.pixels import PixelSpace, Statistic
from sat_ext.tasks import Task, as_task
from sat_ext.threats import Threat, as_threat


class NoGradient(ValueError):
    """The model has no gradients that an attack on single images could follow."""


def risk_ladder(
    model: nn.Module,
    data: Data,
    perturbation: Perturbation,
    *,
    task: Task | None = None,
    batch_size: int = 64,
    steps: int = 10,
    ignore_index: int | None = None,
    across_ranks: bool = False,
    fast: bool = True,
) -> dict[int | None, float]:
    """The attack's success rate on `data` by sharedness: 1, 2, 4, ..., `batch_size`, and None.

    None is the universal `perturbation`, whose threat and target all levels share. Every
    heap starts from the perturbation of the heap that contains it, and keeps that unless it finds a
    better one, so the rate cannot rise with the sharedness. `batch_size` is a power of two.
    """
    if batch_size < 1 or batch_size & (batch_size - 1):
        raise ValueError(f"batch_size must be a power of two, not {batch_size}")
    problem = Problem(
        model,
        not_learnt(model, data),
        perturbation.threat,
        as_task(task, ignore_index, unwrap(model)),
        perturbation.space,
        target=perturbation.target,
        across_ranks=across_ranks,
        fast=fast,
    )
    perturbation(problem.sample)  # Refuses one of another size.
    levels = [batch_size >> halvings for halvings in range(batch_size.bit_length())]
    start = problem.space.to_tensor_units(perturbation.delta[None].to(problem.ball.radius))
    rates = _descend(problem, start, levels, steps)
    return dict(zip([*reversed(levels), None], reversed(rates), strict=True))


def pgd_accuracy(
    model: nn.Module,
    data: Data,
    eps: float | None = None,
    *,
    threat: Threat | None = None,
    task: Task | None = None,
    steps: int = 20,
    mask: Tensor | None = None,
    bounds: Sequence[float] = (0.0, 1.0),
    mean: Statistic = None,
    std: Statistic = None,
    ignore_index: int | None = None,
    across_ranks: bool = False,
    fast: bool = True,
) -> float:
    """The accuracy when each image gets a perturbation of its own, by PGD on the margin.

    It is usually far below the accuracy under a universal perturbation of the same radius.
    """
    problem = Problem(
        model,
        not_learnt(model, data),
        as_threat(eps, threat, mask),
        as_task(task, ignore_index, unwrap(model)),
        PixelSpace.of(bounds, mean, std),
        across_ranks=across_ranks,
        fast=fast,
    )
    return 1 - _descend(problem, problem.origin(problem.ball), [1], steps)[-1]


def _descend(problem: Problem, start: Tensor, levels: list[int], count: int) -> list[float]:
    """The success rate of `start`, and then of each level. Each divides the one before."""
    if count < 1:
        raise ValueError(f"steps must be at least 1, not {count}")
    if (useful := mend_gradients(problem)) is None:
        raise NoGradient(NO_GRADIENT)
    if not useful:
        raise NoGradient("the attack did not work: its gradients point no better than chance")
    ball, radius, task = problem.ball, problem.ball.radius, problem.task
    shares = torch.linspace(1, 0.1, count, device=radius.device).to(radius).view(-1, *radius.shape)
    steps = Steps(shares * max(0.5, 4 / count) * radius)
    totals = torch.zeros(len(levels) + 2, dtype=torch.int64, device=radius.device)
    for batch in problem.batches.source.batches(levels[0]):
        x, y = problem.batches.labelled(*batch)
        if problem.batches.predicts_labels:  # The accelerated model's are unfit for a score.
            y = task.predict(problem.output(x))
        each = start.expand_as(x)
        wins, labels = _successes(problem, x, y, each)
        sums = [labels.sum(), wins.sum()]
        # Every image that is not yet fooled has a gradient, however far it is from the boundary.
        options = tuple(radius.new_full((len(x),), value) for value in (0.15, 1.0, -1.0))
        for sharedness in levels:
            settings = PgdSettings(problem.margin, sharedness)
            delta, _ = problem.pgd(
                settings, ball, steps, each[::sharedness].clone(), x, (y, *options)
            )
            heap = torch.arange(len(x), device=x.device) // sharedness
            new_wins, _ = _successes(problem, x, y, delta[heap])
            gains = wins.new_zeros(math.ceil(len(x) / sharedness))
            better = gains.index_add_(0, heap, new_wins - wins)[heap] >= 0
            each = delta[heap].where(better.view(-1, *[1] * (x.ndim - 1)), each)
            wins = new_wins.where(better, wins)
            sums.append(wins.sum())
        totals = totals + torch.stack(sums)
    labels, *successes = problem.ranks.sum(totals).tolist()
    return [n / labels for n in successes]


def _successes(problem: Problem, x: Tensor, y: Any, each: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's successes on the user's own model, and how many it could have."""
    output = problem.output(problem.ball.apply(x, each, 1))
    wins = problem.task.success(output, y) + 0
    return wins, torch.ones_like(wins) * problem.task.count(output, y)
