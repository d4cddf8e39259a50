"""One perturbation for all images."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from sat_ext.attacks.deepfool import DeepFool
from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.perturbation import Perturbation
from sat_ext.attacks.portfolio import Portfolio
from sat_ext.attacks.problem import Problem
from sat_ext.attacks.sga import Sga
from sat_ext.attacks.spgd import Spgd
from sat_ext.data.sources import Data
from sat_ext.runtime.pixels import PixelSpace, Statistic

METHODS: dict[str, type[Method]] = {kind.name: kind for kind in (Portfolio, Spgd, Sga, DeepFool)}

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
    eps: float,
    *,
    method: str | Method = "portfolio",
    budget: int | None = None,
    target: int | Tensor | None = None,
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
        model: Returns logits [N, C] or [N, C, H, W]. It runs in eval mode and is left as it was.
        data: `(x, y)`, a `Dataset` or a `DataLoader`. Without labels the predictions are used.
        eps: The l-infinity radius, in pixel units.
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
    space = PixelSpace.of(bounds, mean, std)
    space.check_radius(eps)
    method = as_method(method, budget)
    problem = Problem(
        model,
        data,
        space,
        target=target,
        mask=mask,
        ignore_index=ignore_index,
        across_ranks=across_ranks,
        fast=fast,
    )
    doubt = None if problem.moves(method.scale_free) else NO_GRADIENT
    radius = problem.radii([eps])
    delta = method.fit(problem, radius, Hints())
    candidates = torch.cat([delta, problem.noise(problem.radii([eps] * (8 if doubt else 1)))])
    scores, rates = problem.judge(candidates)
    best = int(scores.argmax())
    # A small lead is chance: at a tiny or a huge radius all candidates are alike.
    if rates[best] > rates[0] + 0.05:
        doubt = doubt or NOISE_WINS
    return as_perturbation(problem, candidates[best : best + 1], eps, method.name, doubt)


def as_method(method: str | Method, budget: int | None = None) -> Method:
    if not isinstance(method, Method):
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        method = METHODS[method]()
    return method if budget is None else replace(method, budget=budget)


def as_perturbation(
    problem: Problem, delta: Tensor, eps: float, method: str, doubt: str | None = None
) -> Perturbation:
    """From one row of a problem's `delta`."""
    notes = (doubt, NO_LABELS if problem.predicts_labels else None)
    return Perturbation(
        problem.space.to_pixel_units(delta)[0].clamp(-eps, eps).contiguous(),
        float(eps),
        problem.space,
        problem.target,
        method,
        mask=problem.mask,
        fitted_on=problem.fitted_on(),
        reliable=doubt is None,
        notes=tuple(filter(None, notes)),
        evaluations=problem.evaluations,
        execution=problem.ascent.execution,
    )
