"""Between one perturbation for all images and one for each: the risk at every sharedness."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sat_ext.attacks.ascent import Rule, Steps
from sat_ext.attacks.perturbation import Perturbation
from sat_ext.attacks.problem import Problem
from sat_ext.data.sources import Data
from sat_ext.ops.arguments import ignored_label
from sat_ext.runtime.model import fit_to_labels, infer
from sat_ext.runtime.pixels import PixelSpace, Statistic


def risk_ladder(
    model: nn.Module,
    data: Data,
    perturbation: Perturbation,
    *,
    batch_size: int = 64,
    steps: int = 10,
    ignore_index: int | None = None,
    across_ranks: bool = False,
    fast: bool = True,
) -> dict[int | None, float]:
    """The attack's success rate on `data` by sharedness: 1, 2, 4, ..., `batch_size`, and None.

    None is the universal `perturbation`, whose radius, target and mask all levels share. Every
    heap starts from the perturbation of the heap that contains it, and keeps that unless it finds a
    better one, so the rate cannot rise with the sharedness. `batch_size` is a power of two.
    """
    if batch_size < 1 or batch_size & (batch_size - 1):
        raise ValueError(f"batch_size must be a power of two, not {batch_size}")
    problem = Problem(
        model,
        data,
        perturbation.space,
        target=perturbation.target,
        mask=perturbation.mask,
        ignore_index=ignore_index,
        across_ranks=across_ranks,
        fast=fast,
    )
    perturbation(problem.source.example)  # Refuses one of another size.
    levels = [batch_size >> halvings for halvings in range(batch_size.bit_length())]
    start = problem.space.to_tensor_units(perturbation.delta[None].to(problem.zeros))
    rates = _descend(problem, start, perturbation.eps, levels, steps)
    return dict(zip([*reversed(levels), None], reversed(rates), strict=True))


def pgd_accuracy(
    model: nn.Module,
    data: Data,
    eps: float,
    *,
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
    space = PixelSpace.of(bounds, mean, std)
    space.check_radius(eps)
    problem = Problem(
        model,
        data,
        space,
        mask=mask,
        ignore_index=ignore_index,
        across_ranks=across_ranks,
        fast=fast,
    )
    return 1 - _descend(problem, problem.zeros, eps, [1], steps)[-1]


def _descend(
    problem: Problem, start: Tensor, eps: float, levels: list[int], count: int
) -> list[float]:
    """The success rate of `start`, and then of each level. Each divides the one before."""
    if count < 1:
        raise ValueError(f"steps must be at least 1, not {count}")
    radius = problem.radii([eps])
    shares = torch.linspace(1, 0.1, count).to(radius).view(-1, *[1] * radius.ndim)
    steps = Steps(radius, shares * max(0.5, 4 / count) * radius)
    totals = torch.zeros(len(levels) + 2, dtype=torch.int64, device=radius.device)
    for batch in problem.source.batches(levels[0]):
        x, y = problem.labelled(*batch)
        if problem.predicts_labels:  # Those are the stand-in's predictions, unfit for a score.
            y = infer(problem.model, x).max(1).indices.view_as(y)
        each = start.expand_as(x)
        wins, labels = _successes(problem, x, y, each)
        totals[0] += labels
        totals[1] += wins.sum()
        # Every image that is not yet fooled pulls, however far it is from the boundary.
        settings = tuple(radius.new_full((len(x),), value) for value in (0.15, 1.0, -1.0))
        for number, sharedness in enumerate(levels, 2):
            rule = Rule(problem.margin, problem.space, sharedness)
            delta, _ = problem.ascent(rule, steps, each[::sharedness].clone(), x, (y, *settings))
            heap = torch.arange(len(x), device=x.device) // sharedness
            new_wins, _ = _successes(problem, x, y, delta[heap])
            gains = wins.new_zeros(math.ceil(len(x) / sharedness)).index_add_(
                0, heap, new_wins - wins
            )
            better = gains[heap] >= 0
            each = delta[heap].where(better.view(-1, *[1] * (x.ndim - 1)), each)
            wins = new_wins.where(better, wins)
            totals[number] += wins.sum()
    labels, *successes = problem.summed(totals).tolist()
    return [n / labels for n in successes]


def _successes(problem: Problem, x: Tensor, y: Tensor, each: Tensor) -> tuple[Tensor, Tensor]:
    """By the user's own model: each image's successes, and all the labels that count."""
    logits = fit_to_labels(infer(problem.model, problem.space.perturb(x, each, 1)), y.shape[1:])
    counted = y != ignored_label(problem.ignore_index, problem.classes)
    wins = ((logits.max(1).indices == y) == (problem.target is not None)) & counted
    return wins.reshape(len(x), -1).sum(1), counted.sum()
