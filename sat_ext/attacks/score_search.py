"""A universal attack that needs forward passes only."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.problem import Problem
from sat_ext.runtime.model import rows_of
from sat_ext.threats import Ball

# The forward passes of a run go by the size of the images, since a model outside torch does not
# show its arithmetic. An image with a label for each pixel tells as much as several with one.
_PASSES, _ELEMENTS, _DENSE_IMAGES = (20_000, 100_000), 4e8, 4
# Each step scores a fresh batch, and probes those of its images that are nearest to the boundary.
_BATCH, _PROBED, _PROBES = 32, 8, 12
# A probe is this share of the radius: large enough that a model's rounding does not swallow it.
_PROBE_SIZE = 0.2
_MARGIN_OPTIONS = 0.3, 0.01, -1
_ADAPTATION = 0.03
_FEWEST_STEPS = 25
# An estimate of more values than this is mostly noise, so its steps must be shorter.
_WELL_ESTIMATED, _MOST_VALUES = 200, 4096
_PASS_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Space:
    """The perturbations that repeat every `tile` pixels and are flat within each `cell`."""

    tile: int
    cell: int

    def grid(self, like: Tensor) -> list[int]:
        """The shape of its free values, for images like the batch `like`."""
        return [like.shape[1], *(math.ceil(min(n, self.tile) / self.cell) for n in like.shape[2:])]

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        """A batch of its free values, as changes of images like the batch `like`."""
        for dim in range(2, like.ndim):
            pixels = torch.arange(like.shape[dim], device=like.device)
            values = values.index_select(dim, pixels % self.tile // self.cell)
        return values


@dataclass(frozen=True)
class _Candidate:
    space: Space
    direction: Tensor
    """The perturbation, scaled to a radius of 1."""
    radius: float
    needed: float = 0.0
    """The logarithm of the radius that would have met the goal lately: the lower, the better."""


@dataclass(frozen=True)
class ScoreSearch(Method):
    """Estimates the gradient from how the scores answer random probes, in a small space.

    The passes that an estimate needs grow with the number of free values. So tiles and coarse
    grids race each other, and the best gets more values only if that helps. A forward pass is half
    a unit of `budget`.
    """

    name: ClassVar[str] = "scores"
    scale_free: ClassVar[bool] = True
    finds_radius: ClassVar[bool] = True

    def work(self, problem: Problem) -> float:
        """The gradients that one run is worth."""
        return self.budget or _usual_passes(problem) / 2

    def fit(self, problem: Problem, ball: Ball, hints: Hints) -> Tensor:
        run = _Run(problem, self.budget, hints.goal or problem.task.goal, adaptive=False)
        if not (radius := float(ball.radius)):
            return ball.zeros()
        if hints.start is None:
            return run.best(radius).direction * radius
        nearby = _Candidate(hints.state or _spaces(problem.sample)[0], hints.start / radius, radius)
        return run.race([nearby], 0.04, 0.1, 0.03)[0].direction * radius

    def minimise(self, problem: Problem, goal: float) -> tuple[Tensor, float, Space]:
        best = _Run(problem, self.budget, goal, adaptive=True).best(problem.largest / 8)
        return best.direction, min(math.exp(best.needed), problem.largest), best.space


class _Run:
    """The rounds of one attack, at a fixed radius or with each candidate adapting its own."""

    def __init__(self, problem: Problem, budget: int | None, goal: float, adaptive: bool) -> None:
        self.problem, self.goal, self.adaptive = problem, goal, adaptive
        worth, world = _DENSE_IMAGES if problem.task.dense else 1, problem.ranks.world
        usual = _usual_passes(problem)
        problem.cut_short |= budget is not None and 2 * budget < usual / 2
        self.batch, self.probed = (math.ceil(n / worth / world) for n in (_BATCH, _PROBED))
        self.cost = self.batch + self.probed * _PROBES
        self.steps = (2 * budget if budget else usual) / self.cost / world
        self.unit = problem.balls([1.0])

    def best(self, radius: float) -> _Candidate:
        like = self.problem.sample
        # On a tiny budget, a few candidates that get somewhere beat many that do not.
        spaces = _spaces(like)[: max(int(self.steps / _FEWEST_STEPS), 1)]
        field = [_Candidate(space, self.unit.zeros(), radius) for space in spaces]
        if self.steps < _FEWEST_STEPS:
            return self.race(field, 1, 0.4, 0.1)[0]
        field = self.race(field, 0.2, 0.4, 0.2)
        best = self.race(field[:2], 0.15, 0.2, 0.1)[0]
        field = [replace(best, space=space) for space in _widened(best.space, like)]
        field = self.race(field, 0.3, 0.2, 0.1)
        return self.race(field[:1], 0.35, 0.2, 0.03)[0]

    def race(
        self, field: list[_Candidate], share: float, first: float, last: float
    ) -> list[_Candidate]:
        """The candidates, best first, after this share of the steps, which shrink evenly."""
        steps = max(int(share * self.steps / len(field)), 1)
        sizes = torch.linspace(first, last, steps, device="cpu").tolist()
        return sorted((self._climb(each, sizes) for each in field), key=lambda each: each.needed)

    def _climb(self, start: _Candidate, sizes: list[float]) -> _Candidate:
        space, direction, radius = start.space, start.direction.clone(), start.radius
        trust = min(_WELL_ESTIMATED / math.prod(space.grid(direction)), 1) ** 0.5
        largest, needed = self.problem.largest, []
        for size in sizes:
            grad, rate = self._estimate(space, direction * radius, radius)
            self.unit.gradient_step_(direction, grad, self.unit.radius * (size * trust))
            surplus = (rate - self.goal) / max(1 - self.goal, 0.02)
            needed.append(math.log(radius) - surplus / 3)
            radius *= math.exp(-_ADAPTATION * self.adaptive * max(surplus, -2))
            radius = min(max(radius, largest / 4096), largest) if self.adaptive else radius
        late = needed[len(needed) // 2 :]
        return _Candidate(space, direction, radius, sum(late) / len(late))

    def _estimate(self, space: Space, delta: Tensor, radius: float) -> tuple[Tensor, float]:
        """The gradient by `delta` within `space`, and the success rate on a fresh batch."""
        problem, task, ball = self.problem, self.problem.task, self.unit
        x, y = problem.batches.draw(self.batch)
        with problem.pgd.accelerator.ready(x) as network:
            output = task.aligned(network.output(ball.apply(x, delta, len(x))), y)
            wins = task.success(output, y).float()
            counts = torch.ones_like(wins) * task.count(output, y)
            slopes = self._objective(output, y, len(x))[1]
            # Where the slopes are all alike, an image that is not yet fooled goes first.
            weights = slopes.reshape(len(x), -1).abs().sum(1) * (1 - 1e-3 * (wins == counts))
            rows = weights.topk(self.probed).indices

            # Every pass has a probe of its own, since only the mean over the images matters.
            signs = delta.new_empty(_PROBES, len(rows), *space.grid(x)).bernoulli_() * 2 - 1
            size, gains = ball.scaled(ball.radius * (_PROBE_SIZE * radius / ball.diagonal)), []
            for part in signs.split(max(_PASS_ELEMENTS // x[rows].numel(), 1)):
                again = rows.repeat(len(part))
                probes = delta + size * space.spread(part.flatten(0, 1), x)
                output = network.output(ball.apply(x[again], probes, 1))
                values = self._objective(output, rows_of(y, again), len(again))[0]
                gains.append((values * slopes[again]).reshape(len(part), len(rows), -1).sum(2))
        problem.pgd.gradients += self.cost // 2
        gain = torch.cat(gains).to(signs)
        gain = (gain - gain.mean(0)).nan_to_num(0, 0, 0)
        grad = space.spread(problem.ranks.sum(torch.tensordot(gain, signs, 2))[None], x)
        won, counted = problem.ranks.sum(torch.stack([wins.sum(), counts.sum()])).tolist()
        return grad if ball.scale is None else grad * (ball.scale > 0), won / max(counted, 1)

    def _objective(self, output: Any, y: Any, images: int) -> tuple[Tensor, Tensor]:
        options = (self.unit.radius.new_full((images,), value) for value in _MARGIN_OPTIONS)
        return self.problem.margin(output, y, *options)


def _usual_passes(problem: Problem) -> float:
    passes = min(max(_ELEMENTS / problem.sample[0].numel(), _PASSES[0]), _PASSES[1])
    return passes / _DENSE_IMAGES if problem.task.dense else passes


def _spaces(like: Tensor) -> list[Space]:
    """The spaces of the first round: tiles, and then low frequencies."""
    side = max(like.shape[2:], default=1)
    tiles = [Space(4, 1), Space(8, 1), Space(16, 2), Space(32, 4)]
    grids = [Space(side, math.ceil(side / cells)) for cells in (8, 16)]
    return list(dict.fromkeys([*(space for space in tiles if 2 * space.tile <= side), *grids]))


def _widened(space: Space, like: Tensor) -> list[Space]:
    """`space`, the next larger one that contains it, and that of all pixels if it is not huge."""
    side = max(like.shape[2:], default=1)
    finer = replace(space, cell=space.cell // 2)
    larger = [finer if finer.cell else Space(min(2 * space.tile, side), 1), Space(side, 1)]
    small = (each for each in larger if math.prod(each.grid(like)) <= _MOST_VALUES)
    return list(dict.fromkeys([space, *small]))
