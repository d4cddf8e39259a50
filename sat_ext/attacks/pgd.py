"""The one loop behind every gradient attack: projected steps on one perturbation a heap."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from sat_ext import ops
from sat_ext.accelerator import Accelerator, Network, Objective, Tensors
from sat_ext.attacks.straight_through import StraightThrough
from sat_ext.runtime import meter
from sat_ext.tasks import Task
from sat_ext.threats import Ball

Nest = Callable[[Tensors], tuple[Any, ...]]


@dataclass(frozen=True)
class PgdSettings:
    """What stays the same from one call of the loop to the next. Each gets its own CUDA graph."""

    objective: Objective
    sharedness: int
    """How many images of one batch share a row of `delta`."""
    batches: int = 1
    """The images are this many batches, end to end, and each step takes the next."""
    follows_sum: bool = False
    """Step along the running sum of the gradients, not along the latest."""
    reduce: Callable[[Tensor], Tensor] | None = None
    """Adds the other ranks' share to the heaps' gradients."""


@dataclass(frozen=True)
class Steps:
    """The schedule of K steps."""

    sizes: Tensor
    """[K, ...]: each is shaped like a ball's radius, and is in pixel units."""
    decays: Tensor | None = None
    """[K, ...]: the factor on the running sum of the gradients before each step adds to it."""


class Pgd:
    """Runs the loop on the accelerated model, and counts what that costs."""

    def __init__(self, model: nn.Module, task: Task, fast: bool = True) -> None:
        self.task = task
        self.accelerator = Accelerator(model, fast, task.read)
        self._gradients = 0
        self.straight_through = isinstance(model, StraightThrough)

    @property
    def gradients(self) -> int:
        """The input gradients taken so far, one an image. A forward pass counts as half."""
        return self._gradients

    @gradients.setter
    def gradients(self, count: int) -> None:
        meter.spend(max(count - self._gradients, 0))
        self._gradients = count

    def through_rounding(self) -> "Pgd":
        """The same loop, on gradients that pass straight through the model's rounding steps."""
        return Pgd(StraightThrough(self.accelerator.model), self.task, self.accelerator.fast)

    def __call__(
        self,
        settings: PgdSettings,
        ball: Ball,
        steps: Steps,
        delta: Tensor,
        x: Tensor,
        labels: tuple[Any, ...],
        total: Tensor | None = None,
        summary: list[float] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The new `delta`, and the running sum `total` if one was given.

        `labels` are the objective's arguments, with one row an image. If their `summary` from the
        task is given, they are checked against the model's output.
        """
        blank, radius, scale = ball.split()
        sums = [delta.new_empty(0) if part is None else part for part in (total, steps.decays)]
        flat, nest = flattened(labels)
        delta, total, no_outputs = self.accelerator.run(
            _take_steps,
            *(x, delta, radius, scale, steps.sizes, *sums, *flat),
            graph=settings.reduce is None and self.task.replayable and nest is tuple,
            settings=settings,
            ball=blank,
            nest=nest,
        )
        self.gradients += len(steps.sizes) * len(x) // settings.batches
        if summary:
            self.task.check(summary, no_outputs)
        return delta, total


def moved(delta: Tensor, start: Tensor) -> Tensor:
    """For each heap, whether the loop changed it by more than a projection's rounding."""
    return ~torch.isclose(delta, start, rtol=1e-5, atol=0).flatten(1).all(1)


def flattened(labels: tuple[Any, ...]) -> tuple[Tensors, Nest]:
    """The tensors in some labels, and what puts rows of them back together.

    A target may be a model's whole output, such as a dict, where a loop can only take tensors.
    """
    if all(isinstance(label, Tensor) for label in labels):
        return labels, tuple
    leaves, structure = tree_flatten(labels)

    def nest(tensors: Tensors) -> tuple[Any, ...]:
        given = iter(tensors)
        rows = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return tree_unflatten(rows, structure)

    return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor)), nest


def _take_steps(
    network: Network,
    x: Tensor,
    delta: Tensor,
    radius: Tensor,
    scale: Tensor,
    sizes: Tensor,
    total: Tensor,
    decays: Tensor,
    *labels: Tensor,
    settings: PgdSettings,
    ball: Ball,
    nest: Nest,
) -> Tensors:
    """Also returns an output for no images, whose shape outlives a graph's capture."""
    ball = ball.joined(x, radius, scale)
    delta, total, sharedness = delta.clone(), total.clone(), settings.sharedness
    shape: list[int] = []

    def objective(output: Any, *labels: Tensor) -> tuple[Tensor, Tensor]:
        shape[:] = output.shape[1:] if isinstance(output, Tensor) else ()
        return settings.objective(output, *nest(labels))

    batches = list(zip(*(tensor.chunk(settings.batches) for tensor in (x, *labels)), strict=True))
    x_adv = torch.empty_like(batches[0][0], dtype=delta.dtype)
    ball.apply(batches[0][0], delta, sharedness, out=x_adv)
    plain = not (len(decays) or settings.reduce)
    # An image with a perturbation of its own and no gradient never moves again, so it need not be
    # run again. A GPU would have to wait to learn which, and the model as it is may be random.
    settles = plain and sharedness == settings.batches == 1 and x.is_cpu
    settles, moving = settles and network.path != "original", None
    for k, size in enumerate(sizes):
        # At the clipped image, not through the clip: that would make the attack much weaker.
        own = batches[k % len(batches)][1:]
        if moving is None or len(moving) == len(x):
            grad, group = network.gradient(x_adv, own, objective, sharedness)
        else:
            grad = network.gradient_of(moving, x_adv, own, objective)
        if settles:
            moving = grad.flatten(1).any(1).nonzero()[:, 0]
        upcoming = batches[(k + 1) % len(batches)][0]
        if group == 1 and plain:
            ball.heap_step_(delta, x_adv, upcoming, grad, sharedness, size)
            continue
        grad = ops.heap_sum(grad, sharedness // group, skip_nonfinite=True)
        if settings.reduce is not None:
            grad = settings.reduce(grad)
        if len(decays):
            torch.addcmul(grad, total, decays[k], out=total)
        ball.step_(delta, total if settings.follows_sum else grad, size)
        ball.apply(upcoming, delta, sharedness, out=x_adv)
    return delta, total, delta.new_empty(0, *shape)
