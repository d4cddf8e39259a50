"""One perturbation for all images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.attacks.method import Hints, Method, as_method
from sat_ext.attacks.perturbation import Perturbation
from sat_ext.attacks.problem import Problem
from sat_ext.data.sources import Data
from sat_ext.runtime.model import unwrap
from sat_ext.runtime.pixels import PixelSpace, Statistic
from sat_ext.tasks import Task, as_task
from sat_ext.threats import Threat, as_threat

NO_LABELS = "The fitting data has no labels, so the model's own predictions stood in for them."
NO_GRADIENT = (
    "Unreliable: the model gives this attack no gradient on most images, so a weak result says "
    "nothing about its robustness."
)
NOISE_WINS = (
    "Unreliable: random noise of the same size did as well as the attack, so the model's "
    "gradients look unusable and a stronger perturbation may exist."
)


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

    It follows `torch.manual_seed`, and is never weaker on the fitting data than random noise.

    Args:
        model: It runs in eval mode, and is left as it was.
        data: `(x, y)`, a `Dataset` or a `DataLoader`. Without labels the predictions are used.
        eps: The radius in pixel units, short for `threat=Linf(eps)`.
        threat: What may be done to an image, such as `L2(5.0)`.
        task: What the model is for; by default classification or segmentation.
        method: `portfolio`, `spgd` (the paper's), `sga` or `deepfool`; or such a `Method` object.
        budget: The input gradients to spend, one an image. By default it suits model and device.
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
    doubt = None if problem.has_gradients(method.scale_free) else NO_GRADIENT
    delta, radius = method.fit(problem, problem.ball, Hints()), problem.threat.eps
    candidates = torch.cat([delta, problem.noise(problem.balls([radius] * (8 if doubt else 1)))])
    scores, rates = problem.validate(candidates)
    best = scores.index(max(scores))
    # A small lead is chance: at a tiny or a huge radius all candidates are alike.
    if rates[best] > rates[0] + 0.05:
        doubt = doubt or NOISE_WINS
    return as_perturbation(problem, candidates[best : best + 1], radius, method.name, doubt)


def as_perturbation(
    problem: Problem, delta: Tensor, eps: float, method: str, doubt: str | None = None
) -> Perturbation:
    """A result for the user, from one row of a problem's `delta`."""
    notes = (doubt, NO_LABELS if problem.batches.predicts_labels else None)
    threat, pixels = problem.threat.sized(eps), problem.space.to_pixel_units(delta.detach()).clone()
    threat.ball(PixelSpace(), pixels).project_(pixels)  # The change of units may round outwards.
    return Perturbation(
        pixels[0].contiguous(),
        threat=threat,
        space=problem.space,
        target=problem.target,
        method=method,
        fitted_on=problem.batches.fitted_on(),
        reliable=doubt is None,
        notes=tuple(filter(None, notes)),
        evaluations=problem.gradients,
        execution=problem.pgd.accelerator.execution,
    )
