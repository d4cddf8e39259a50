"""What all universal attacks (see method.py) share: the model, the data, the aim and the step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor, nn

from sat_ext.attacks.ascent import Ascent, Rule, Steps
from sat_ext.attacks.objective import EvaluationLoss, MarginLoss
from sat_ext.data.digests import digests
from sat_ext.data.sources import Data, Source
from sat_ext.ops.arguments import ignored_label
from sat_ext.runtime import ranks
from sat_ext.runtime.labels import LabelRange, as_labels, as_target
from sat_ext.runtime.model import device_of, evaluating, infer, own_input
from sat_ext.runtime.pixels import PixelSpace, delta_dtype

# The input elements in one pass of the model, and in one call of the ascent.
_PASS_ELEMENTS = {"cpu": 1 << 22, "other": 1 << 24}
_BLOCK_ELEMENTS = 1 << 25
_BLOCK_STEPS = 25
# Unlabelled data up to this size is labelled once; any larger, each time that it is drawn.
_LABELLED_ONCE = 4096


class Problem:
    """One perturbation is sought for `model` on `data`. Tensors here are in tensor units."""

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        space: PixelSpace,
        *,
        target: int | Tensor | None = None,
        mask: Tensor | None = None,
        ignore_index: int | None = None,
        across_ranks: bool = False,
        fast: bool = True,
    ) -> None:
        self.ascent = Ascent(model, fast)
        self.model, self.space, self.ignore_index = self.ascent.model, space, ignore_index
        self.world = ranks.world_size() if across_ranks else 1
        shard = (ranks.rank() if across_ranks else 0, self.world)
        self.source = Source(data, device_of(self.model, data), shard).keep()
        self.evaluations = 0
        """Input gradients so far, one an image, over all ranks. A forward pass counts as half."""

        sample, y = self.source.draw(max(2, min(64, (1 << 20) // self.source.example.numel())))
        space.check_images(sample)
        self.sample = self.agreed(sample)
        """A few fitting images."""
        output = infer(self.model, self.sample)
        self.classes, self.dense = output.shape[1], output.shape[2:].numel() > 1
        self.target = as_target(target, output, ignore_index)
        if target is None and y is not None:
            self._require_labels(y)
        self.margin = MarginLoss.of(output, ignore_index, target is not None)
        self.zeros = torch.zeros_like(sample[:1], dtype=delta_dtype(sample))
        allowed = _as_mask(mask, self.zeros)
        self.mask = None if mask is None else allowed[0]
        self._unit = space.to_tensor_units(allowed)
        self._jury: tuple[Tensor, Tensor] | None = None
        self._seen = [torch.empty(0, dtype=torch.int64, device=sample.device)]
        self._label_size = output.shape[2:] if self.dense else ()
        self.predicts_labels = target is None and not self.source.labelled
        """Whether the model's own predictions stand in for labels."""
        if self.predicts_labels and (self.source.count or math.inf) <= _LABELLED_ONCE:
            self.source.label(self._predict)

    def radii(self, radii: Sequence[float]) -> Tensor:
        """[R, ...]: each radius, in pixel units, as the bound on a row of `delta`."""
        return torch.cat([self._unit * eps for eps in radii])

    def noise(self, eps: Tensor) -> Tensor:
        """For each radius, a random corner of its ball."""
        signs = torch.empty_like(self.zeros.expand(len(eps), *self.zeros.shape[1:])).bernoulli_()
        return self.agreed(signs.mul_(2).sub_(1).mul_(eps))

    def cross_entropy(self, cap: float | None) -> EvaluationLoss:
        return EvaluationLoss(cap, self.ignore_index, self.target is not None)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """This rank's next `count` images, with the labels to move from or the target to reach."""
        return self._noted(*self.source.draw(count))

    def fitted_on(self) -> Tensor:
        """The digests of the images that any rank has drawn or set aside so far."""
        self._seen = [torch.cat(self._seen).unique()]
        return self.gathered(self._seen[0].cpu())

    def labelled(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor]:
        self.space.check_images(x)
        if self.target is not None:
            return x, self.target.expand(len(x), *self.target.shape)
        y = self._predict(x) if y is None else as_labels(y, x)
        LabelRange.of(y, self.ignore_index).check(self.classes)
        return x, y

    def climb(self, rule: Rule, steps: Steps, delta: Tensor, *settings: Tensor) -> Tensor:
        """Take `steps`, each on a fresh batch of `rule.sharedness` images that all heaps see.

        `settings` are further arguments of the objective, with one value a heap. A batch too large
        for one pass is accumulated over several.
        """
        heaps, elements = len(delta), self.zeros.numel()
        batch = math.ceil(rule.sharedness / self.world)
        limit = _PASS_ELEMENTS["cpu" if delta.is_cpu else "other"]
        parts = math.ceil(batch / max(limit // (heaps * elements), 1))
        batch = math.ceil(batch / parts)
        steps = _accumulating(steps, parts) if parts > 1 else steps
        total = None if steps.decays is None else torch.zeros_like(delta)
        block = min(max(_BLOCK_ELEMENTS // (heaps * batch * elements), 1), _BLOCK_STEPS)
        for first in range(0, len(steps.sizes), block):
            sizes = steps.sizes[first : first + block]
            decays = None if steps.decays is None else steps.decays[first : first + block]
            x, y = (_for_each_heap(t, len(sizes), heaps) for t in self.draw(len(sizes) * batch))
            labels = (y, *(t.repeat_interleave(batch).repeat(len(sizes)) for t in settings))
            step_rule = replace(
                rule, sharedness=batch, batches=len(sizes), follows_sum=total is not None
            )
            delta, summed = self.ascend(
                step_rule, Steps(steps.eps, sizes, decays), delta, x, labels, total
            )
            total = None if total is None else summed
        return delta

    def ascend(
        self,
        rule: Rule,
        steps: Steps,
        delta: Tensor,
        x: Tensor,
        labels: tuple[Tensor, ...],
        total: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """`Ascent` on this rank's share of the batches."""
        self.evaluations += len(steps.sizes) * len(x) // rule.batches * self.world
        if self.world > 1:
            rule = replace(rule, reduce=ranks.sum_over_ranks)
        return self.ascent(rule, steps, delta, x, labels, total)

    def jury(self, images: int) -> tuple[Tensor, Tensor]:
        """Fitting images kept for choosing. The first call sets them aside, `images` at most."""
        if self._jury is None:
            images = max(min(images, _BLOCK_ELEMENTS // self.zeros.numel()) // self.world, 1)
            self._jury = self._noted(*self.source.hold_out(images))
        return self._jury

    def judge(self, deltas: Tensor) -> tuple[Tensor, Tensor]:
        """Each candidate's smooth and exact success rate on the jury."""
        counts = deltas.new_zeros(len(deltas), 3)
        for x, y in zip(*map(self._passes, self.jury(128)), strict=True):
            perturbed = (self.space.perturb(x, delta[None], len(x)) for delta in deltas)
            for row, logits in zip(counts, self.ascent.outputs(perturbed), strict=True):
                row += self.margin.successes(logits, y)
            self.evaluations += len(deltas) * len(x) * self.world // 2
        counts = self.summed(counts).cpu()
        smooth, exact = (counts[:, :2] / counts[:, 2:].clamp_min(1)).T
        return smooth, exact

    def moves(self, scale_free: bool) -> bool:
        """Whether most clean images have a gradient, under the margin or the cross-entropy."""
        x, y = self.labelled(self.sample[:8], None)
        ones = self.zeros.new_ones(len(x))
        settings = (ones, ones, -ones.long()) if scale_free else ()
        rule = Rule(self.margin if scale_free else self.cross_entropy(None), self.space, 1)
        unit = self.zeros.new_ones((1,) * x.ndim)
        start = torch.zeros_like(x, dtype=unit.dtype)
        delta, _ = self.ascent(rule, Steps(unit, unit[None]), start, x, (y, *settings))
        # A targeted attack has rightly nothing to do for an image that is already at the target.
        share = delta.flatten(1).any(1).float().mean()
        return bool(self.agreed(share) >= (0.5 if self.target is None else 0.1))

    def agreed(self, tensor: Tensor) -> Tensor:
        """The first rank's value of something random."""
        return ranks.from_first_rank(tensor) if self.world > 1 else tensor

    def summed(self, tensor: Tensor) -> Tensor:
        return ranks.sum_over_ranks(tensor) if self.world > 1 else tensor

    def gathered(self, tensor: Tensor) -> Tensor:
        """Every rank's rows, end to end."""
        return torch.cat(ranks.values_of_all(tensor)) if self.world > 1 else tensor

    @cached_property
    def flops(self) -> int:
        """Of one image's input gradient, counting convolutions and matrix products."""
        from torch.utils.flop_counter import FlopCounterMode

        # Without gradients the counter fails on a view of a weight, and misses fused attention.
        with evaluating(self.model, self.zeros.device), torch.enable_grad():
            x = own_input(self.model, self.sample[:2])
            with FlopCounterMode(display=False) as counter:
                self.model(x)
        return max(counter.get_total_flops(), self.zeros.numel())

    def _require_labels(self, first: Tensor) -> None:
        """Void has no gradient, so any perturbation would pass for the best."""
        void = ignored_label(self.ignore_index, self.classes)
        labels = chain([first], (y for _, y in self.source.batches() if y is not None))
        counted = any(bool((y.long() != void).any()) for y in labels)
        if not self.summed(first.new_tensor(counted, dtype=torch.int64)):
            raise ValueError("every label is void, so there is nothing to attack")

    def _noted(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor]:
        batch = self.labelled(x, y)
        self._seen.append(digests(x, self.space))
        return batch

    def _passes(self, batch: Tensor) -> tuple[Tensor, ...]:
        """Images or their labels, in parts small enough for one forward pass on any device."""
        return batch.split(max(_PASS_ELEMENTS["cpu"] // self.zeros.numel(), 1))

    def _predict(self, x: Tensor) -> Tensor:
        predictions = [logits.max(1).indices for logits in self.ascent.outputs(self._passes(x))]
        return torch.cat(predictions).view(len(x), *self._label_size)


def _as_mask(mask: Tensor | None, like: Tensor) -> Tensor:
    if mask is None:
        return like.new_ones((1,) * like.ndim)
    mask = torch.as_tensor(mask).detach().to(like.device, like.dtype)
    if mask.ndim > like.ndim or any(
        size not in (1, full)
        for size, full in zip(mask.shape[::-1], like.shape[::-1], strict=False)
    ):
        raise ValueError(
            f"a mask of shape {list(mask.shape)} does not fit images of {list(like.shape[1:])}"
        )
    if not (mask.min() >= 0 and 0 < mask.max() <= 1):
        raise ValueError("a mask's values must lie between 0 and 1, and not all be 0")
    return torch.empty_like(like).copy_(mask)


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
    return Steps(steps.eps, sizes, decays)
