"""One perturbation for all images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.attacks import notes
from sat_ext.attacks.masking import suited
from sat_ext.attacks.method import Hints, Method, as_method
from sat_ext.attacks.perturbation import Perturbation
from sat_ext.attacks.problem import Problem
from sat_ext.data.sources import Data
from sat_ext.runtime import meter
from sat_ext.runtime.model import unwrap
from sat_ext.runtime.pixels import PixelSpace, Statistic
from sat_ext.tasks import Task, as_task
from sat_ext.threats import Threat, as_threat


def universal_attack(
    model: nn.Module,
    data: Data,
    eps: float | None = None,
    *,
    threat: Threat | None = None,
    task: Task | None = None,
    method: str | Method = "portfolio",
    budget: int | None = None,
    target: Any = None,
    mask: Tensor | None = None,
    bounds: Sequence[float] = (0.0, 1.0),
    mean: Statistic = None,
    std: Statistic = None,
    ignore_index: int | None = None,
    across_ranks: bool = False,
    fast: bool = True,
) -> Perturbation:
    """Fit one perturbation that fools `model` on images like `data`. Score it on other images.

    It follows `torch.manual_seed`, and is never weaker on the fitting data than random noise. For
    8-bit images it is made of whole grey levels, so that it survives their being saved.

    Args:
        model: It runs in eval mode, and is left as it was.
        data: `(x, y)`, a `Dataset` or a `DataLoader`. Without labels the predictions are used.
        eps: The radius in pixel units, short for `threat=Linf(eps)`.
        threat: What may be done to an image, such as `L2(5.0)`.
        task: What the model is for; by default classification or segmentation.
        method: `portfolio`, `spgd` (the paper's), `sga`, `deepfool` or `scores` (forward passes
            only); or such a `Method` object.
        budget: The input gradients to spend, one an image. By default it runs until it stalls.
        target: A class to predict, or for segmentation a scene [H, W]. None for any mistake.
        mask: Broadcasts against one image. The perturbation is exactly zero where it is.
        bounds, mean, std: The images are `(pixel - mean) / std`, with pixels within `bounds`.
        ignore_index: The label that is left out; 255 by default, unless that is a class.
        across_ranks: All ranks call it together, and each reads its share of `data`. A
            `DataLoader` is taken to hold this rank's share already.
        fast: False runs the model as it is: no rewriting, lower precision or CUDA graph.
    """
    method = as_method(method, budget)
    problem = Problem(
        model,
        data,
        as_threat(eps, threat, mask),
        as_task(task, ignore_index, unwrap(model)),
        PixelSpace.of(bounds, mean, std),
        target=target,
        across_ranks=across_ranks,
        fast=fast,
    )
    method.check(problem)
    method, doubts = suited(problem, method)
    sure = notes.reliable(doubts)
    meter.expect(method.work(problem) / problem.ranks.world)
    delta, radius = method.fit(problem, problem.ball, Hints()), problem.threat.eps
    candidates = torch.cat([delta, problem.noise(problem.balls([radius] * (1 if sure else 8)))])
    scores, rates = problem.validate(candidates)
    best = scores.index(max(scores))
    # A small lead is chance: at a tiny or a huge radius all candidates are alike.
    if rates[best] > rates[0] + 0.05 and sure and not problem.cut_short:
        doubts.append(notes.NOISE_WINS)
    found = as_perturbation(problem, candidates[best : best + 1], radius, method.name, doubts)
    if not problem.space.holds_bytes(problem.sample):
        return found
    return for_bytes(found) or replace(found, notes=(*found.notes, notes.NOT_FOR_BYTES))


def for_bytes(perturbation: Perturbation) -> Perturbation | None:
    """The perturbation in whole grey levels, unless rounding would take much of it away."""
    threat, rounded = perturbation.threat, perturbation.in_whole_levels()
    lost = torch.dist(rounded.delta, perturbation.delta) > 0.35 * perturbation.delta.norm()
    whole = math.isclose(
        threat.for_bytes(perturbation.space.span / 255).eps, threat.eps, rel_tol=1e-4
    )
    return rounded if whole and not lost else None


def as_perturbation(
    problem: Problem, delta: Tensor, eps: float, method: str, doubts: Sequence[str] = ()
) -> Perturbation:
    """A result for the user, from one row of a problem's `delta`."""
    said = [*doubts, *[notes.CUT_SHORT] * problem.cut_short]
    said += [notes.NO_LABELS] * problem.batches.predicts_labels
    threat, pixels = problem.threat.sized(eps), problem.space.to_pixel_units(delta.detach()).clone()
    threat.ball(PixelSpace(), pixels).project_(pixels)  # The change of units may round outwards.
    return Perturbation(
        pixels[0].contiguous(),
        threat=threat,
        space=problem.space,
        target=problem.target,
        method=method,
        fitted_on=problem.batches.fitted_on(),
        reliable=notes.reliable(said),
        notes=tuple(said),
        evaluations=problem.gradients,
        execution=problem.pgd.accelerator.execution,
    )
