"""The one loop behind every gradient attack: signed steps on one perturbation a heap."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from sat_ext import ops
from sat_ext.accelerator import Accelerator, Network, Objective, Tensors
from sat_ext.runtime.labels import LabelRange
from sat_ext.runtime.pixels import PixelSpace


@dataclass(frozen=True)
class Rule:
    """The part of an ascent that is no tensor. A CUDA graph is kept for each."""

    objective: Objective
    space: PixelSpace
    sharedness: int
    """Images of one batch that share a row of `delta`."""
    batches: int = 1
    """The images are this many batches, end to end, and each step takes the next."""
    follows_sum: bool = False
    """Step along the running sum of the gradients, not along the latest."""
    tiles: tuple[int, ...] = ()
    """For each heap, the period at which its steps repeat across the image, or 0."""
    reduce: Callable[[Tensor], Tensor] | None = None
    """Adds the other ranks' share to the heaps' gradients."""


@dataclass(frozen=True)
class Steps:
    """In tensor units. Each of `sizes` and `eps` broadcasts against `delta`."""

    eps: Tensor
    sizes: Tensor
    """[K, ...]"""
    decays: Tensor | None = None
    """[K]: the factor on the running sum of the gradients before each step adds to it."""


class Ascent(Accelerator):
    """Runs the loop on the fastest network that stands in for a model."""

    def __call__(
        self,
        rule: Rule,
        steps: Steps,
        delta: Tensor,
        x: Tensor,
        labels: Tensors,
        total: Tensor | None = None,
        label_range: LabelRange = LabelRange(),  # noqa: B008 (it is frozen)
    ) -> tuple[Tensor, Tensor]:
        """The new `delta`, and the running sum `total` if one was given.

        `labels` are the objective's arguments, with one row an image.
        """
        sums = [delta.new_empty(0) if part is None else part for part in (total, steps.decays)]
        tensors = (x, delta, steps.eps, steps.sizes, *sums, *labels)
        delta, total = self.run(_take_steps, *tensors, graph=rule.reduce is None, rule=rule)
        assert self._network is not None and self._network.classes is not None
        label_range.check(self._network.classes)
        return delta, total


def _take_steps(
    network: Network,
    x: Tensor,
    delta: Tensor,
    eps: Tensor,
    sizes: Tensor,
    total: Tensor,
    decays: Tensor,
    *labels: Tensor,
    rule: Rule,
) -> Tensors:
    delta, total = delta.clone(), total.clone()
    sharedness, bounds = rule.sharedness, rule.space.tensor_bounds(x)
    batches = list(zip(*(tensor.chunk(rule.batches) for tensor in (x, *labels)), strict=True))
    x_adv = torch.empty_like(batches[0][0], dtype=delta.dtype)
    ops.heap_apply(batches[0][0], delta, sharedness, bounds=bounds, out=x_adv)
    plain = not (len(decays) or any(rule.tiles) or rule.reduce)
    # An image with a perturbation of its own and no gradient never moves again, so it need not be
    # run again. A GPU would have to wait to learn which, and the model as it is may be random.
    settles = plain and sharedness == rule.batches == 1 and x.is_cpu and network.path != "original"
    settles, moving = settles and bool((delta.abs() <= eps).all()), None
    for k, size in enumerate(sizes):
        # At the clipped image, not through the clip: that would make the attack much weaker.
        own = batches[k % len(batches)][1:]
        if moving is None or len(moving) == len(x):
            grad, group = network.gradient(x_adv, own, rule.objective, sharedness)
        else:
            grad = network.gradient_of(moving, x_adv, own, rule.objective)
        if settles:
            moving = grad.flatten(1).any(1).nonzero()[:, 0]
        upcoming = batches[(k + 1) % len(batches)][0]
        if group == 1 and plain:
            ops.heap_step_(delta, x_adv, upcoming, grad, sharedness, size, eps, bounds=bounds)
            continue
        grad = ops.heap_sum(grad, sharedness // group, skip_nonfinite=True)
        if rule.reduce is not None:
            grad = rule.reduce(grad)
        for heap, period in enumerate(rule.tiles):
            if period:
                # Where a mask lets nothing move, the gradient is not the tile's.
                grad[heap] = _periodic(grad[heap] * (eps.expand_as(grad)[heap] > 0), period)
        if len(decays):
            torch.addcmul(grad, total, decays[k], out=total)
        ops.sign_step_(delta, total if rule.follows_sum else grad, size, eps)
        ops.heap_apply(upcoming, delta, sharedness, bounds=bounds, out=x_adv)
    return delta, total


def _periodic(grad: Tensor, period: int) -> Tensor:
    """[C, H, W]: each element as the mean over all the tiles, at its place in a tile."""
    channels, height, width = grad.shape
    padded = F.pad(grad, (0, -width % period, 0, -height % period))
    tiles = padded.reshape(channels, -1, period, padded.shape[2] // period, period)
    mean = tiles.mean((1, 3), keepdim=True).expand_as(tiles)
    return mean.reshape(padded.shape)[:, :height, :width]
