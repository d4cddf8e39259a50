"""Restarts of the default attack that climb side by side, each adapting a radius of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sat_ext import ops
from sat_ext.accelerator import Network, Objective, Tensors
from sat_ext.attacks.pgd import Nest, flattened
from sat_ext.attacks.problem import Problem
from sat_ext.runtime.transfer import to_tensor
from sat_ext.tasks import Task
from sat_ext.threats import Ball
from sat_ext.threats.ball import normalised

_BLOCK_STEPS = 10
_BLOCK_ELEMENTS = 1 << 25
# No radius falls below this share of the largest, which is a sixteenth of a grey level.
_LEAST_RADIUS = 2.0**-12


@dataclass(frozen=True)
class Style:
    """How one restart climbs. `MarginLoss` explains the first three."""

    width: float = 0.3
    tail: float = 0.01
    target_class: int = -1
    tile: int = 0
    """Repeat one square of this side, as in TSC-UAP: with few parameters, it needs few images."""


@dataclass(frozen=True)
class Schedule:
    """One stretch of steps. Their sizes are shares of the radius, and fall geometrically."""

    steps: int
    batch: int
    first_step: float
    last_step: float
    momentum: float = 0.6
    adaptation: float = 0.0
    """How fast a radius follows the success rate by the end; at 0 it is fixed."""


@dataclass(frozen=True)
class Restarts:
    """Each tensor has one row a restart, and stays on the device."""

    styles: tuple[Style, ...]
    directions: Tensor
    """The perturbations, scaled to a radius of 1."""
    momenta: Tensor
    radii: Tensor
    rates: Tensor
    """The success on the fresh batches of the last stretch's second half."""
    needed: Tensor
    """The logarithm of the radius that would have met the goal there: the lower, the better."""

    @classmethod
    def of(cls, styles: list[Style], directions: Tensor, radius: Tensor) -> "Restarts":
        radii = radius.expand(len(styles), *radius.shape[1:]).clone()
        nothing = radii.new_zeros(len(styles))
        return cls(tuple(styles), directions, torch.zeros_like(directions), radii, nothing, nothing)

    def best(self, count: int) -> "Restarts":
        order = self.needed.argsort(stable=True)[:count]
        tensors = (getattr(self, field.name)[order] for field in fields(self)[1:])
        return Restarts(tuple(self.styles[row] for row in order.tolist()), *tensors)

    def released(self) -> "Restarts":
        """Free to go to any class, now that each has been led towards one."""
        styles = (Style(tile=s.tile) if s.target_class >= 0 else s for s in self.styles)
        return replace(self, styles=tuple(styles))

    def climb(self, problem: Problem, schedule: Schedule, goal: float) -> "Restarts":
        """Take the schedule's steps, each on a fresh batch that all restarts see."""
        rows, like, steps = len(self.styles), self.radii, schedule.steps
        batch = math.ceil(schedule.batch / problem.ranks.world)
        progress = torch.linspace(0, 1, steps, device="cpu")
        sizes = schedule.first_step * (schedule.last_step / schedule.first_step) ** progress
        # Large steps hold the success down, which says nothing about the radius that is needed.
        speeds = schedule.adaptation * progress.square()
        table = to_tensor(torch.stack([sizes, speeds, sizes * 0 + schedule.momentum], 1), like)
        options = [[style.width, style.tail, style.target_class] for style in self.styles]
        options_ = to_tensor(options, like).repeat_interleave(batch, 0).T.contiguous()
        state, traces = [self.directions, self.momenta, self.radii], []
        block = min(max(_BLOCK_ELEMENTS // (batch * self.directions[0].numel()), 1), _BLOCK_STEPS)
        blank, _, scale = problem.ball.split()
        tiles = tuple(style.tile for style in self.styles)
        reduce = problem.ranks.sum if problem.ranks.world > 1 else None
        settings = _Settings(
            problem.margin, problem.task, blank, tiles, goal, problem.largest, reduce
        )
        for part in table.split(block):
            x, y = problem.batches.draw(len(part) * batch)
            labels, nest = flattened((y,))
            *state, trace = problem.pgd.accelerator.run(
                _advance,
                *(x, *state, scale, part, options_, *labels),
                graph=reduce is None and problem.task.replayable and nest is tuple,
                settings=settings,
                nest=nest,
            )
            traces.append(trace)
            problem.pgd.gradients += len(x) * rows
        radii, successes, counts = torch.cat(traces)[steps // 2 :].unbind(1)
        rates = successes.sum(0) / counts.sum(0).clamp_min(1)
        needed = radii.log().mean(0) - _surplus(rates, goal, clamp=False) / 3
        return Restarts(self.styles, state[0], state[1], state[2], rates, needed)


@dataclass(frozen=True)
class _Settings:
    objective: Objective
    task: Task
    ball: Ball
    tiles: tuple[int, ...]
    goal: float
    largest: float
    reduce: Callable[[Tensor], Tensor] | None


def _surplus(rates: Tensor, goal: float, clamp: bool = True) -> Tensor:
    """How far a success rate is above the goal, where 1 stands for all that is left to gain."""
    surplus = (rates - goal) / max(1 - goal, 0.02)
    return surplus.clamp(min=-2) if clamp else surplus


def _advance(
    network: Network,
    x: Tensor,
    directions: Tensor,
    momenta: Tensor,
    radii: Tensor,
    scale: Tensor,
    table: Tensor,
    options: Tensor,
    *labels: Tensor,
    settings: _Settings,
    nest: Nest,
) -> Tensors:
    """A block of steps. The trace holds each step's radii, successes and counts of labels."""
    ball, task = settings.ball.joined(x, torch.ones_like(radii[:1]), scale), settings.task
    directions, rows, batch, trace = directions.clone(), len(radii), len(x) // len(table), []
    reduce, largest = settings.reduce or (lambda tensor: tensor), settings.largest

    def objective(output: Any, tally: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        """The pass that gives the gradient also shows the success, which is noted in `tally`."""
        (y,) = nest(rest[len(options) :])
        output = task.aligned(output, y)
        with torch.no_grad():
            tally[:, 0], tally[:, 1] = task.success(output, y), task.count(output, y)
        return settings.objective(output, y, *rest[: len(options)])

    for k, (size, speed, decay) in enumerate(table):
        images, *y = (torch.cat([t[k * batch : (k + 1) * batch]] * rows) for t in (x, *labels))
        x_adv = torch.empty_like(images, dtype=directions.dtype)
        ball.apply(images, directions * radii, batch, out=x_adv)
        tally = radii.new_zeros(len(images), 2)
        grad, group = network.gradient(x_adv, (tally, *options, *y), objective, batch)
        grad = reduce(ops.heap_sum(grad, batch // group, skip_nonfinite=True))
        if ball.scale is not None:  # Where a mask lets nothing move, the gradient must not count.
            grad *= ball.scale > 0
        for row, period in enumerate(settings.tiles):
            if period:
                grad[row] = periodic(grad[row], period)
        momenta = torch.addcmul(normalised(grad), momenta, decay)
        ball.gradient_step_(directions, momenta, size)

        successes, counts = reduce(tally.view(rows, batch, 2).sum(1)).T
        trace.append(torch.stack([radii.flatten(), successes, counts]))
        surplus = _surplus(successes / counts, settings.goal).nan_to_num(0).view_as(radii)
        radii = (radii * torch.exp(-speed * surplus)).clamp(largest * _LEAST_RADIUS, largest)
    return directions, momenta, radii, torch.stack(trace)


def periodic(grad: Tensor, period: int) -> Tensor:
    """[C, H, W]: each element as the mean over all the tiles, at its place in a tile."""
    channels, height, width = grad.shape
    padded = F.pad(grad, (0, -width % period, 0, -height % period))
    tiles = padded.reshape(channels, -1, period, padded.shape[2] // period, period)
    mean = tiles.mean((1, 3), keepdim=True).expand_as(tiles)
    return mean.reshape(padded.shape)[:, :height, :width]
