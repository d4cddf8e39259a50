"""Telling when a model's gradients mislead, and choosing how to attack it anyway."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat_ext.attacks import notes
from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.portfolio import Portfolio
from sat_ext.attacks.problem import Problem
from sat_ext.attacks.score_search import ScoreSearch
from sat_ext.attacks.straight_through import rounds
from sat_ext.runtime.randomness import RepeatedDraws
from sat_ext.threats import Ball

# The lengths of a trial step, as shares of the largest radius. The second is for a coarse model.
_STEPS = (1 / 255, 8 / 255)
# A true gradient gains about the root of the number of pixels times what a random step changes,
# and a useless one gains no more than that step. Little is asked, and less of very few pixels.
_LEAST_LEAD = 2.4


def suited(problem: Problem, method: Method) -> tuple[Method, list[str]]:
    """The method to run in place of `method`, and what the result must say about that."""
    if isinstance(method, ScoreSearch):
        return method, [notes.SCORES_ONLY]
    if not isinstance(method, Portfolio):  # The published attacks stay as they were published.
        return method, [] if problem.has_gradients(method.scale_free) else [notes.NO_GRADIENT]
    useful = mend_gradients(problem)
    said = [notes.STRAIGHT_THROUGH] * problem.pgd.straight_through
    if useful is None:
        return ScoreSearch(method.budget), [notes.SCORES_TOOK_OVER, notes.SCORES_ONLY]
    if not useful:
        return _Both(method.budget), [notes.MISLEADING, *said]
    return method, said


def mend_gradients(problem: Problem) -> bool | None:
    """Pass gradients through the model's rounding, if that makes them better.

    Returns whether they are then of use, or None if there are none.
    """
    enough = min(0.8 * problem.ball.free**0.25, _LEAST_LEAD)
    if not rounds(problem.model, problem.sample[:2]):
        lead = _lead(problem, enough)
    else:
        own, lead = problem.pgd, _lead(problem)
        problem.pgd = own.through_rounding()
        # Not every rounding hides a gradient: an interpolation's weights are `x - floor(x)`.
        if (mended := _lead(problem)) is not None and (lead is None or mended > lead):
            lead = mended
        else:
            problem.pgd = own
    return None if lead is None else lead >= enough


def _lead(problem: Problem, enough: float = math.inf) -> float | None:
    """What a step up each image's gradient gains, over what a random step changes.

    None means that there is no gradient. It takes 8 gradients, and 24 forward passes if the first
    step leads by `enough`.
    """
    try:
        trial = problem.trial_step(scale_free=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # Forward passes have worked, so the model refuses to be differentiated.
        return None
    if trial is None:
        return None
    x, labels, start, signs = trial
    draws, generator = RepeatedDraws(x.device), torch.Generator(x.device).manual_seed(1)
    noise = problem.balls([problem.largest] * len(x)).noise(generator)
    # Under l2 too: its many tiny changes could climb a ripple, and pass for a true gradient.
    step = signs * noise.abs()

    def objective(delta: Tensor) -> tuple[Tensor, Tensor]:
        # On the user's own model, since 16 bits might drown so small a change.
        output = draws.run(0, partial(problem.output, problem.ball.apply(x, delta, 1)))
        return problem.margin(output, *labels)

    def gains(change: Tensor) -> Tensor:
        return ((objective(start + change)[0] - values) * slopes).reshape(len(x), -1).sum(1)

    values, slopes = objective(start)
    lead = 0.0
    for size in _STEPS:
        ratio = gains(step * size).sum() / gains(noise * size).abs().sum()
        lead = max(lead, float(problem.ranks.broadcast(ratio.nan_to_num(0))))
        if lead >= enough:
            break
    return lead


@dataclass(frozen=True)
class _Both(Method):
    """The better of the two attacks: gradients that mislead on one image may serve on average."""

    name: ClassVar[str] = Portfolio.name
    finds_radius: ClassVar[bool] = True

    def work(self, problem: Problem) -> float:
        return sum(method.work(problem) for method in self._methods())

    def fit(self, problem: Problem, ball: Ball, hints: Hints) -> Tensor:
        if hints.state is not None:
            method, state = hints.state
            return method.fit(problem, ball, replace(hints, state=state))
        deltas = torch.cat([method.fit(problem, ball, hints) for method in self._methods()])
        scores, _ = problem.validate(deltas)
        return deltas[scores.index(max(scores))][None]

    def minimise(self, problem: Problem, goal: float) -> tuple[Tensor, float, Any]:
        runs = [(method, *method.minimise(problem, goal)) for method in self._methods()]
        method, direction, radius, state = min(runs, key=lambda run: run[2])
        return direction, radius, (method, state)

    def _methods(self) -> list[Method]:
        half = self.budget and max(self.budget // 2, 1)
        return [Portfolio(half), ScoreSearch(half)]
