"""The default universal attack: a race between losses and starts, run side by side as heaps."""

import math
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.pgd import PgdSettings, Steps
from sat_ext.attacks.problem import Problem
from sat_ext.runtime.transfer import to_tensor
from sat_ext.threats import Ball

# The default budget: this much arithmetic, but between the fewest and the most gradients.
_FLOPS = {"cpu": 2e13, "other": 1e15}
_MOST = {"cpu": 10_000, "other": 200_000}
_FEWEST = 200
# The share of the budget for each round, and for validating after them.
_ROUNDS, _VALIDATING = (0.35, 0.25, 0.25), 0.15
_FIRST_ROUND_STEPS = 14, 40
_LAST_STEP = 0.03
_MILD: dict[str, Any] = {"first_step": 0.8, "momentum": 0.5, "width": 0.3}
# Once a tile fools most of a small batch, the few images left would throw it about.
_STEADY: dict[str, Any] = {"first_step": 0.4, "momentum": 0.85, "width": 0.6}
_AMPLE_RESTARTS = 8
_TILE = 32
_MOST_TARGET_CLASSES = 32


@dataclass(frozen=True)
class _Style:
    """How one heap climbs. `MarginLoss` explains the first three."""

    width: float = 0.2
    tail: float = 0.01
    target_class: int = -1
    tile: int = 0
    """Repeat one patch of this size: with few parameters, it needs few images."""
    first_step: float = 2.0
    """The first step's size in radii. Steps that cross the whole ball get out of poor optima."""
    momentum: float = 0.0


@dataclass(frozen=True)
class _Restart:
    delta: Tensor
    style: _Style
    score: float = 0.0
    rate: float = 0.0


@dataclass(frozen=True)
class Portfolio(Method):
    """Many short runs, then longer ones from the best, compared on a validation set.

    A universal perturbation mostly drives all images to one class, and a run rarely leaves the
    class that it began with. So the first round tries the classes, and the later ones refine.
    """

    name: ClassVar[str] = "portfolio"
    scale_free: ClassVar[bool] = True
    warm_starts: ClassVar[bool] = True

    def fit(self, problem: Problem, ball: Ball, hints: Hints) -> Tensor:
        budget = self.budget or default_budget(problem)
        batch = math.ceil(min(math.sqrt(budget) / (16 if problem.task.dense else 6), 256))
        styles = _styles(problem)
        # Every style gets a short run if the budget allows, and more runs only if they are long.
        short, long = (int(_ROUNDS[0] * budget / batch / steps) for steps in _FIRST_ROUND_STEPS)
        entrants = min(max(min(short, len(styles)), long, 2), 24)
        problem.batches.validation(max(int(2 * _VALIDATING * budget / (entrants + 7)), 8))

        def validated(deltas: Tensor, styles: list[_Style]) -> list[_Restart]:
            scores, rates = problem.validate(deltas)
            return list(map(_Restart, deltas.split(1), styles, scores, rates))

        warm = replace(styles[0], **_MILD)
        known = [] if hints.starts is None else validated(hints.starts, [warm] * len(hints.starts))
        for number, share in enumerate(_ROUNDS):
            known.sort(key=lambda restart: -restart.score)
            if known and _settled(known[0].rate, hints.goal, tried=number > 0):
                break
            if number == 0:
                fresh = islice(cycle(styles), entrants - len(known[:1]))
                restarts = [*known[:1], *(_fresh(problem, ball, style) for style in fresh)]
            else:
                restarts = _successors(known, number, entrants)
            steps = max(int(share * budget / (len(restarts) * batch)), 1)
            deltas = _run(problem, ball, restarts, steps, batch)
            known += validated(deltas, [restart.style for restart in restarts])
        return max(known, key=lambda restart: restart.score).delta


def default_budget(problem: Problem) -> int:
    """Counted, not timed, so that a seed gives the same result on a busy machine."""
    kind = "cpu" if problem.sample.is_cpu else "other"
    return int(min(max(_FLOPS[kind] / problem.flops, _FEWEST), _MOST[kind]))


def _styles(problem: Problem) -> list[_Style]:
    """The first round, most promising first."""
    size = problem.sample.shape[2:]
    plain, convex = _Style(width=0.3), _Style(width=0.15, tail=1.0)
    styles = [plain, convex] if problem.target is None else [convex, plain]
    if len(size) == 2 and min(size) >= 2 * _TILE:
        tiled = [replace(style, tile=_TILE, first_step=1.0, momentum=0.5) for style in styles]
        others = [replace(tiled[0], tile=tile) for tile in (_TILE // 2, 2 * _TILE)]
        scene = problem.target is not None and problem.task.dense  # A scene does not repeat.
        styles = styles if scene else [tiled[0], styles[0], tiled[1], *others]
    if problem.target is not None or not 0 < (problem.classes or 0) <= _MOST_TARGET_CLASSES:
        return styles
    order = torch.randperm(problem.classes or 0, device="cpu").to(problem.sample.device)
    aimed = replace(styles[0], width=0.5, first_step=1.2, momentum=0.5)
    each = [replace(aimed, target_class=c) for c in problem.ranks.broadcast(order).tolist()]
    return [*styles[: len(styles) // 2], *each, *styles[len(styles) // 2 :]]


def _fresh(problem: Problem, ball: Ball, style: _Style) -> _Restart:
    # A random start would break a tile's period, and lean towards another than the target class.
    plain = not style.tile and style.target_class < 0
    return _Restart(problem.noise(ball) if plain else problem.origin(ball), style)


def _successors(ranked: list[_Restart], number: int, entrants: int) -> list[_Restart]:
    """The best two go on, and then the best alone.

    Mild steps keep a run at its class. If the budget allows, the leader also gets a run of large
    steps, which may find a better optimum, and at the end one of small steps, untiled.
    """

    def going_on(restart: _Restart, **changes: Any) -> _Restart:
        manner = _STEADY if restart.style.tile else _MILD
        return replace(restart, style=replace(restart.style, target_class=-1, **manner | changes))

    leader = ranked[0]
    if number == 1:
        bold = going_on(leader, first_step=2.0, momentum=0.0, width=0.15)
        return [*map(going_on, ranked[:2]), bold][: min(entrants // 2, 3)]
    fine = going_on(leader, first_step=0.25, tile=0)
    if leader.style.tile:
        return [going_on(leader), fine][: 1 + (entrants >= _AMPLE_RESTARTS)]
    return [going_on(leader, width=0.2), fine]


def _settled(rate: float, goal: float | None, tried: bool) -> bool:
    """Whether more work could hardly change which side of the goal the best result is on."""
    return goal is not None and (rate >= goal + (1 - goal) / 3 or (tried and rate < goal / 2))


def _run(problem: Problem, ball: Ball, restarts: list[_Restart], count: int, batch: int) -> Tensor:
    def column(name: str) -> Tensor:
        return to_tensor([getattr(restart.style, name) for restart in restarts], radius)

    radius = ball.radius
    first, momentum = (
        column(name).view(-1, *radius.shape[1:]) for name in ("first_step", "momentum")
    )
    progress = to_tensor(torch.linspace(0, 1, count, device="cpu"), radius).view(-1, *radius.shape)
    sizes = first * (_LAST_STEP / first) ** progress * radius
    steps = Steps(sizes, momentum.expand(count, *momentum.shape))
    settings = PgdSettings(problem.margin, batch, tiles=tuple(r.style.tile for r in restarts))
    delta = torch.cat([restart.delta for restart in restarts])
    options = map(column, ("width", "tail", "target_class"))
    return problem.climb(settings, ball, steps, delta, *options)
