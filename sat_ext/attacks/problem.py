"""What every universal attack (see method.py) is given: a model, data, a threat and a task."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sat_ext.accelerator import Accelerator, in_passes, joined
from sat_ext.attacks.batches import Batches
from sat_ext.attacks.pgd import Pgd, PgdSettings, Steps, moved
from sat_ext.data.sources import Data, Source
from sat_ext.runtime import meter
from sat_ext.runtime.model import device_of, flops, infer, rows_of, unwrap
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.runtime.randomness import RepeatedDraws
from sat_ext.runtime.ranks import Ranks
from sat_ext.runtime.transfer import to_tensor
from sat_ext.tasks import Task
from sat_ext.threats import Ball, Threat

# The most input elements that the model is handed at once, and that one call of the loop gets.
_BATCH_ELEMENTS = {"cpu": 1 << 22, "other": 1 << 24}
_BLOCK_ELEMENTS = 1 << 25
_BLOCK_STEPS = 25


class Problem:
    """`batches` draws the images, `pgd` runs the model, and `climb` is the loop over both."""

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        threat: Threat,
        task: Task,
        space: PixelSpace = PixelSpace(),  # noqa: B008 (it is frozen)
        *,
        target: Any = None,
        across_ranks: bool = False,
        fast: bool = True,
    ) -> None:
        self.model, self.threat, self.space = unwrap(model), threat, space
        self.ranks = ranks = Ranks.of(across_ranks)
        source = Source(data, device_of(self.model, data), (ranks.rank, ranks.world)).keep()
        sample, y = source.draw(max(2, min(64, (1 << 20) // source.example.numel())))
        space.check_images(sample)
        threat.check(space, sample.shape[1:])
        self.sample = ranks.broadcast(sample)
        """A few fitting images."""
        self._few = rows_of((sample, y), slice(8))
        self.ball = threat.ball(space, sample)
        self.largest = threat.largest(space, sample.shape[1:])
        self.cut_short = False
        """Whether an attack has stopped for lack of budget, and not because it was done."""

        self.task = task
        output = self.output(self.sample)
        self.task, self.target = task.for_output(output, sample), None
        if target is not None:
            self.task, self.target = self.task.aimed(target, output, sample)
        self.classes, self.margin = self.task.classes(output), self.task.margin(output)
        self.pgd = Pgd(self.model, self.task, fast)
        predict = partial(_predict, self.pgd.accelerator, self.task)
        example = rows_of(output, slice(1))
        self.batches = Batches(source, space, ranks, self.task, example, self.target, predict)

    @property
    def gradients(self) -> int:
        """The input gradients that all ranks have taken so far, one an image."""
        return self.pgd.gradients * self.ranks.world

    @cached_property
    def flops(self) -> int:
        """The arithmetic of one image's input gradient, which is that of two forward passes."""
        return max(flops(self.model, self.sample[:2]), self.sample[0].numel())

    def output(self, x: Tensor) -> Any:
        """What the user's own model returns, as the task reads it."""
        meter.spend(meter.FORWARD * len(x))
        return in_passes(partial(infer, self.model, read=self.task.read), x)

    def balls(self, radii: Sequence[float]) -> Ball:
        """The threat at each of these radii."""
        return self.ball.with_radius(to_tensor(radii, self.ball.radius))

    def noise(self, ball: Ball) -> Tensor:
        return self.ranks.broadcast(ball.noise())

    def origin(self, ball: Ball) -> Tensor:
        """No perturbation, or a faint one if the loss may have no gradient at clean images."""
        return ball.zeros() if self.classes else self.noise(ball) / 16

    def climb(self, settings: PgdSettings, ball: Ball, steps: Steps, delta: Tensor) -> Tensor:
        """Take `steps`, each on a fresh batch of `settings.sharedness` images that all heaps see.

        A batch too large to hold at once is accumulated over several parts.
        """
        heaps, elements = len(delta), delta[0].numel()
        batch = math.ceil(settings.sharedness / self.ranks.world)
        limit = _BATCH_ELEMENTS["cpu" if delta.is_cpu else "other"]
        parts = math.ceil(batch / max(limit // (heaps * elements), 1))
        batch = math.ceil(batch / parts)
        steps = _accumulating(steps, parts) if parts > 1 else steps
        total = None if steps.decays is None else torch.zeros_like(delta)
        settings = replace(settings, sharedness=batch, follows_sum=total is not None)
        block = min(max(_BLOCK_ELEMENTS // (heaps * batch * elements), 1), _BLOCK_STEPS)
        for first in range(0, len(steps.sizes), block):
            sizes = steps.sizes[first : first + block]
            decays = None if steps.decays is None else steps.decays[first : first + block]
            repeated = partial(_for_each_heap, steps=len(sizes), heaps=heaps)
            x, y = tree_map_only(Tensor, repeated, self.batches.draw(len(sizes) * batch))
            own = self.on_all_ranks(replace(settings, batches=len(sizes)))
            delta, summed = self.pgd(own, ball, Steps(sizes, decays), delta, x, (y,), total)
            total = None if total is None else summed
        return delta

    def on_all_ranks(self, settings: PgdSettings) -> PgdSettings:
        """Settings under which each rank's batch is its share of one heap."""
        return replace(settings, reduce=self.ranks.sum if self.ranks.world > 1 else None)

    def validate(self, deltas: Tensor) -> tuple[list[float], list[float]]:
        """Each candidate's smooth and exact success rate on the validation set."""
        images, labels = self.batches.validation()
        with self.pgd.accelerator.ready(images) as network:
            counts = deltas.new_zeros(len(deltas), 3)
            for rows, (row, delta) in product(_parts(images), zip(counts, deltas, strict=True)):
                x, y = images[rows], rows_of(labels, rows)
                output = network.output(self.ball.apply(x, delta[None], len(x)))
                successes = self.task.success(output := self.task.aligned(output, y), y)
                row[0] += self.margin.smooth_success(output, y)
                row[1] += successes.sum()
                row[2] += (torch.ones_like(successes) * self.task.count(output, y)).sum()
        self.pgd.gradients += len(deltas) * len(images) // 2
        counts = self.ranks.sum(counts)
        smooth, exact = (counts[:, :2] / counts[:, 2:].clamp_min(1)).T.tolist()
        return smooth, exact

    def has_gradients(self, scale_free: bool) -> bool:
        """Whether most images have a gradient, under the margin or else the plain loss."""
        return self.trial_step(scale_free) is not None

    def trial_step(self, scale_free: bool) -> tuple[Tensor, tuple[Any, ...], Tensor, Tensor] | None:
        """A few images, their objective's labels, a start for each, and its gradient's signs.

        None means that most images have no gradient. A random model gets the draws that
        `RepeatedDraws` has for the key 0.
        """
        x, y = self._few
        # Predictions are never void or fooled already, but only with classes are they like labels.
        x, y = self.batches.labelled(x, None if self.classes else y)
        ones = self.ball.radius.new_ones(len(x))
        objective = self.margin if scale_free else self.task.objective()
        labels = (y, ones, ones, -ones) if scale_free else (y,)
        # Not at the clean images, where a distance from the clean output has no gradient.
        generator = torch.Generator(x.device).manual_seed(0)
        start = self.balls([self.largest / 255] * len(x)).noise(generator)
        ball, spent = self.balls([self.largest]), self.pgd.gradients
        steps = Steps(ball.radius[None] / 2)
        step = partial(self.pgd, PgdSettings(objective, 1), ball, steps, start, x, labels)
        delta, _ = RepeatedDraws(x.device).run(0, step)
        self.pgd.gradients = spent
        # A targeted attack has rightly nothing to do for an image that is already at the target.
        share = moved(delta, start).float().mean()
        if self.ranks.broadcast(share) < (0.5 if self.target is None else 0.1):
            return None
        return x, labels, start, (delta - start).sign()


def _parts(images: Tensor) -> list[slice]:
    """The rows of each part that is small enough for a forward pass on any device."""
    size = max(_BATCH_ELEMENTS["cpu"] // images[0].numel(), 1)
    return [slice(first, first + size) for first in range(0, len(images), size)]


def _predict(accelerator: Accelerator, task: Task, x: Tensor) -> Any:
    with accelerator.ready(x) as network:
        return joined([task.predict(network.output(x[rows])) for rows in _parts(x)])


def _for_each_heap(tensor: Tensor, steps: int, heaps: int) -> Tensor:
    """Repeat each step's batch, once for each heap."""
    if heaps == 1:
        return tensor
    return torch.cat([batch for batch in tensor.chunk(steps) for _ in range(heaps)])


def _accumulating(steps: Steps, parts: int) -> Steps:
    """Each step as `parts` steps: the gradients add up, and only the last one moves."""
    sizes = steps.sizes.new_zeros(len(steps.sizes) * parts, *steps.sizes.shape[1:])
    sizes[parts - 1 :: parts] = steps.sizes
    first = sizes.new_zeros(len(steps.sizes)) if steps.decays is None else steps.decays
    decays = first.new_ones(len(sizes), *first.shape[1:])
    decays[::parts] = first
    return Steps(sizes, decays)
