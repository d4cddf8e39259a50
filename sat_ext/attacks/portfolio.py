"""The default universal attack: a race between losses and starts, run side by side as heaps."""

import math
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat_ext.attacks.ascent import Rule, Steps
from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.problem import Problem

# The default budget: this much arithmetic, but between the fewest and the most gradients.
_FLOPS = {"cpu": 2e13, "other": 1e15}
_MOST = {"cpu": 10_000, "other": 200_000}
_FEWEST = 200
# The share of the budget for each round, and for judging after them.
_ROUNDS, _JUDGING = (0.35, 0.25, 0.25), 0.15
_FIRST_ROUND_STEPS = 14, 40
_LAST_STEP = 0.03
_MILD: dict[str, Any] = {"heat": 0.8, "momentum": 0.5, "width": 0.3}
# Once a tile fools most of a small batch, the few images left would throw it about.
_STEADY: dict[str, Any] = {"heat": 0.4, "momentum": 0.85, "width": 0.6}
_AMPLE_FIELD = 8
_TILE = 32
_MOST_LURES = 32


@dataclass(frozen=True)
class _Style:
    """How one heap climbs. `MarginLoss` explains the first three."""

    width: float = 0.2
    tail: float = 0.01
    lure: int = -1
    tile: int = 0
    """Repeat one patch of this size: with few parameters, it needs few images."""
    heat: float = 2.0
    """The first step in radii. Steps that cross the whole ball get out of poor optima."""
    momentum: float = 0.0


@dataclass(frozen=True)
class _Runner:
    delta: Tensor
    style: _Style
    score: float = 0.0
    rate: float = 0.0


@dataclass(frozen=True)
class Portfolio(Method):
    """Many short runs, then longer ones from the best, judged on fitting images set aside.

    A universal perturbation mostly drives all images to one class, and a run rarely leaves the
    class that it began with. So the first round tries the classes, and the later ones refine.
    """

    name: ClassVar[str] = "portfolio"
    scale_free: ClassVar[bool] = True

    def fit(self, problem: Problem, eps: Tensor, hints: Hints) -> Tensor:
        budget = self.budget or default_budget(problem)
        batch = math.ceil(min(math.sqrt(budget) / (16 if problem.dense else 6), 256))
        styles = _styles(problem)
        # Every style gets a short run if the budget allows, and more runs only if they are long.
        short, long = (int(_ROUNDS[0] * budget / batch / steps) for steps in _FIRST_ROUND_STEPS)
        field = min(max(min(short, len(styles)), long, 2), 24)
        problem.jury(max(int(2 * _JUDGING * budget / (field + 7)), 8))

        def judged(deltas: Tensor, styles: list[_Style]) -> list[_Runner]:
            scores, rates = (values.tolist() for values in problem.judge(deltas))
            return list(map(_Runner, deltas.split(1), styles, scores, rates))

        warm = replace(styles[0], **_MILD)
        known = [] if hints.starts is None else judged(hints.starts, [warm] * len(hints.starts))
        for number, share in enumerate(_ROUNDS):
            known.sort(key=lambda runner: -runner.score)
            if known and _settled(known[0].rate, hints.goal, tried=number > 0):
                break
            if number == 0:
                fresh = islice(cycle(styles), field - len(known[:1]))
                runners = [*known[:1], *(_fresh(problem, eps, style) for style in fresh)]
            else:
                runners = _successors(known, number, field)
            steps = max(int(share * budget / (len(runners) * batch)), 1)
            deltas = _run(problem, eps, runners, steps, batch)
            known += judged(deltas, [runner.style for runner in runners])
        return max(known, key=lambda runner: runner.score).delta


def default_budget(problem: Problem) -> int:
    """Counted, not timed, so that a seed gives the same result on a busy machine."""
    kind = "cpu" if problem.zeros.is_cpu else "other"
    return int(min(max(_FLOPS[kind] / problem.flops, _FEWEST), _MOST[kind]))


def _styles(problem: Problem) -> list[_Style]:
    """The first round, most promising first."""
    size = problem.zeros.shape[2:]
    plain, convex = _Style(width=0.3), _Style(width=0.15, tail=1.0)
    styles = [plain, convex] if problem.target is None else [convex, plain]
    if len(size) == 2 and min(size) >= 2 * _TILE:
        tiled = [replace(style, tile=_TILE, heat=1.0, momentum=0.5) for style in styles]
        others = [replace(tiled[0], tile=tile) for tile in (_TILE // 2, 2 * _TILE)]
        scene = problem.target is not None and problem.dense  # A scene does not repeat.
        styles = styles if scene else [tiled[0], styles[0], tiled[1], *others]
    if problem.target is not None or problem.classes > _MOST_LURES:
        return styles
    lures = problem.agreed(torch.randperm(problem.classes).to(problem.zeros.device)).tolist()
    lured = replace(styles[0], width=0.5, heat=1.2, momentum=0.5)
    half = len(styles) // 2
    return [*styles[:half], *(replace(lured, lure=lure) for lure in lures), *styles[half:]]


def _fresh(problem: Problem, eps: Tensor, style: _Style) -> _Runner:
    # A random start would break a tile's period, and lean towards another class than the lure.
    return _Runner(problem.zeros if style.tile or style.lure >= 0 else problem.noise(eps), style)


def _successors(ranked: list[_Runner], number: int, field: int) -> list[_Runner]:
    """The best two go on, and then the best alone.

    Mild steps keep a run at its class. If the budget allows, the leader also gets a hot run, which
    may find a better optimum, and at the end a cool one that is free of its tile.
    """

    def going_on(runner: _Runner, **changes: Any) -> _Runner:
        manner = _STEADY if runner.style.tile else _MILD
        return replace(runner, style=replace(runner.style, lure=-1, **manner | changes))

    leader = ranked[0]
    if number == 1:
        hot = going_on(leader, heat=2.0, momentum=0.0, width=0.15)
        return [*map(going_on, ranked[:2]), hot][: min(field // 2, 3)]
    cool = going_on(leader, heat=0.25, tile=0)
    if leader.style.tile:
        return [going_on(leader), cool][: 1 + (field >= _AMPLE_FIELD)]
    return [going_on(leader, width=0.2), cool]


def _settled(rate: float, goal: float | None, tried: bool) -> bool:
    """Whether more work could hardly change which side of the goal the best result is on."""
    return goal is not None and (rate >= goal + (1 - goal) / 3 or (tried and rate < goal / 2))


def _run(problem: Problem, eps: Tensor, runners: list[_Runner], count: int, batch: int) -> Tensor:
    def column(name: str) -> Tensor:
        return eps.new_tensor([getattr(runner.style, name) for runner in runners])

    heat, momentum = (column(name).view(-1, *[1] * (eps.ndim - 1)) for name in ("heat", "momentum"))
    progress = torch.linspace(0, 1, count).to(eps).view(-1, *[1] * eps.ndim)
    sizes = heat * (_LAST_STEP / heat) ** progress * eps
    steps = Steps(eps, sizes, momentum.expand(count, *momentum.shape))
    tiles = tuple(runner.style.tile for runner in runners)
    rule = Rule(problem.margin, problem.space, batch, tiles=tiles)
    delta = torch.cat([runner.delta for runner in runners])
    return problem.climb(rule, steps, delta, column("width"), column("tail"), column("lure"))
