"""The default universal attack: many short restarts, of which the best goes on until it stalls."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.problem import Problem
from sat_ext.attacks.restarts import Restarts, Schedule, Style, periodic
from sat_ext.runtime import meter
from sat_ext.threats import Ball

_PROBE = Schedule(20, 10, 0.6, 0.3, adaptation=0.5)
_EXPLORE = Schedule(36, 9, 1.0, 0.2, adaptation=0.15)
_SELECT = Schedule(45, 20, 1.0, 0.15, momentum=0.3, adaptation=0.1)
_REFINE = Schedule(120, 32, 1.0, 0.03, momentum=0.3, adaptation=0.05)
_NEIGHBOUR = Schedule(30, 20, 0.25, 0.03)
_FINALISTS = 3

# The schedules above take about this many gradients. A large model gets a shorter form of them,
# by its arithmetic and never by the clock or the device, so that all machines do the same work.
_STANDARD, _STANDARD_FLOPS, _LEAST_EFFORT = 14_000, 3e13, 0.35
_CEILING, _CEILING_FLOPS = (2, 10), 1.5e14
# An image with a label for each pixel tells as much as several with one.
_DENSE_IMAGES = 4
# The attack has stalled once a stretch lowers the radius that it needs by less than this share.
_STALL = 0.02
_TILE = 32
_MOST_TARGET_CLASSES = 32


@dataclass(frozen=True)
class Portfolio(Method):
    """Tries many starts briefly, a few for longer, and the best until it stops improving.

    A universal perturbation mostly drives all images to one class, and a run rarely leaves the
    class that it began with. So the first round tries the classes. Every batch is fresh, so the
    success on it is a fair score, and ranks the restarts at no cost.
    """

    name: ClassVar[str] = "portfolio"
    scale_free: ClassVar[bool] = True
    finds_radius: ClassVar[bool] = True

    def work(self, problem: Problem) -> float:
        return _Run(problem, self.budget, problem.task.goal, adaptive=False).planned

    def fit(self, problem: Problem, ball: Ball, hints: Hints) -> Tensor:
        run = _Run(problem, self.budget, hints.goal or problem.task.goal, adaptive=False)
        if hints.start is None:
            return run.best(ball.radius).directions * ball.radius
        style = hints.state or _styles(problem)[0]
        nearby = Restarts.of([style], hints.start / ball.radius, ball.radius)
        return run.climb(nearby, _NEIGHBOUR).directions * ball.radius

    def minimise(self, problem: Problem, goal: float) -> tuple[Tensor, float, Style]:
        run = _Run(problem, self.budget, goal, adaptive=True)
        first = _fresh(problem, _styles(problem)[:1], problem.balls([problem.largest / 16]).radius)
        best = run.best(run.climb(first, _PROBE).radii)
        return best.directions, min(math.exp(float(best.needed)), problem.largest), best.styles[0]


class _Run:
    """The rounds of one attack, at a fixed radius or with each restart adapting its own."""

    def __init__(self, problem: Problem, budget: int | None, goal: float, adaptive: bool) -> None:
        self.problem, self.budget, self.goal, self.adaptive = problem, budget, goal, adaptive
        self._worth = _DENSE_IMAGES if problem.task.dense else 1
        least = _STANDARD * _LEAST_EFFORT / self._worth
        standard = min(max(_STANDARD_FLOPS / problem.flops, least), _STANDARD)
        self.planned = budget or standard
        self.effort = self.planned / _STANDARD
        self.ample = (budget or standard) >= standard / 2
        least, most = (factor * standard for factor in _CEILING)
        self.ceiling = problem.gradients + min(max(_CEILING_FLOPS / problem.flops, least), most)

    def best(self, radius: Tensor) -> Restarts:
        # On a tiny budget, a few restarts that get somewhere beat many that do not.
        styles = _styles(self.problem)[: max(int(80 * self.effort), 2)]
        each = min(10 / len(styles), 2)
        restarts = self.climb(_fresh(self.problem, styles, radius), _EXPLORE, each)
        restarts = restarts.best(min(_FINALISTS, len(styles) - 1))
        restarts = self.climb(restarts.released(), _SELECT)
        return self._until_stalled(self.climb(restarts.best(1), _REFINE))

    def climb(self, restarts: Restarts, schedule: Schedule, more: float = 1) -> Restarts:
        """The schedule at this run's effort, and `more` times that."""
        images = schedule.steps * schedule.batch * self.effort * more
        # Steps matter more than their batches: less effort shrinks those, and more grows both.
        factor = min(self.effort * more, (self.effort * more) ** 0.5)
        batch = max(round(schedule.batch * factor / self._worth), 2)
        scaled = replace(
            schedule,
            steps=max(round(images / batch), 2),
            batch=batch,
            adaptation=schedule.adaptation * self.adaptive * self._worth,
        )
        return restarts.climb(self.problem, scaled, self.goal)

    def _until_stalled(self, best: Restarts) -> Restarts:
        problem, more = self.problem, 1
        while True:
            before, later = problem.gradients, self.climb(best, _REFINE, more)
            gain, rate = torch.cat([best.needed - later.needed, later.rates]).tolist()
            best = later if gain > -_STALL else best
            if (gain < _STALL and self.ample) or (rate == 1 and not self.adaptive):
                return best
            if self.budget or problem.gradients + 2 * (problem.gradients - before) > self.ceiling:
                problem.cut_short = True
                return best
            meter.expect(2 * (problem.gradients - before) / problem.ranks.world, more=True)
            more *= 2


def _styles(problem: Problem) -> list[Style]:
    """The first round, most promising first."""
    size, classes = problem.sample.shape[2:], problem.classes or 0
    plain, convex = Style(), Style(width=0.15, tail=1.0)
    styles = [plain, convex] if problem.target is None else [convex, plain]
    scene = problem.target is not None and problem.task.dense  # A scene does not repeat.
    if len(size) == 2 and min(size) >= 2 * _TILE and not scene:
        # Among many classes, which one a tile ends at is luck, and a wide margin finds better ones.
        wide = replace(styles[0], width=0.3 if 0 < classes <= _MOST_TARGET_CLASSES else 1.5)
        tiled = [replace(wide, tile=_TILE * eighths // 8) for eighths in (8, 4, 8, 8, 4, 6)]
        styles = [tiled[0], styles[0], *tiled[1:], replace(styles[1], tile=2 * _TILE)]
    if problem.target is not None or not 0 < classes <= _MOST_TARGET_CLASSES:
        return styles
    order = torch.randperm(classes, device="cpu").to(problem.sample.device)
    aimed = replace(styles[0], width=0.5)
    each = [replace(aimed, target_class=c) for c in problem.ranks.broadcast(order).tolist()]
    return [*styles[: min(len(styles) // 2, 3)], *each]


def _fresh(problem: Problem, styles: list[Style], radius: Tensor) -> Restarts:
    ball = problem.balls([1.0] * len(styles))
    directions, noise = problem.origin(ball), problem.noise(ball)
    # From zero, tiles of one style would all take the same path.
    for row, style in enumerate(styles):
        if style.tile and style.target_class < 0:
            free = 1 if ball.scale is None else ball.scale[0] > 0
            directions[row] = periodic(noise[row], style.tile) * free
    ball.project_(directions)
    return Restarts.of(styles, directions, radius)
