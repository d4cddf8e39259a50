"""The defender's loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext import ops
from sat_ext.accelerator import Execution, is_capturing
from sat_ext.attacks.heap import HeapAdversary
from sat_ext.ops.arguments import ignored_label
from sat_ext.runtime import ranks
from sat_ext.runtime.labels import LabelRange, as_labels
from sat_ext.tasks.logits import fit_to_labels, logits_of


class MixedLoss:
    """`(1 - sigma) * loss(x) + sigma * loss(perturb(x, y))`, from one pass of the model.

    Each term is `cross_entropy`'s mean, or 0 if every label is void. With `across_ranks` the mean
    is over the labels of all ranks, once DDP has averaged the gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        perturb: Callable[[Tensor, Tensor], Tensor],
        sigma: float,
        *,
        label_smoothing: float = 0.1,
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        across_ranks: bool = False,
    ) -> None:
        for name, share in (("sigma", sigma), ("label_smoothing", label_smoothing)):
            if not 0 <= share <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {share}")
        self.model, self.perturb, self.sigma = model, perturb, sigma
        self.label_smoothing, self.weight = label_smoothing, weight
        self.ignore_index, self.across_ranks = ignore_index, across_ranks
        self.logits: Tensor | None = None
        """Of the last call, detached: the clean images' first, unless `sigma` is 1."""

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        y = as_labels(y, x)
        # The CPU's loss op checks labels itself; CUDA's cannot without waiting.
        unchecked = x.is_cuda and not torch.compiler.is_compiling() and not is_capturing(x)
        label_range = LabelRange.of(y, self.ignore_index) if unchecked else LabelRange()
        halves = [(1 - self.sigma, x)] if self.sigma < 1 else []
        if self.sigma > 0:
            halves.append((self.sigma, self.perturb(x, y)))
        # Together, so that BatchNorm sees the mixture, and counts one batch.
        images = torch.cat([half for _, half in halves]) if len(halves) == 2 else halves[0][1]
        logits = fit_to_labels(logits_of(self.model(images)), y.shape[1:])
        label_range.check(logits.shape[1])
        self.logits = logits.detach()

        weight = None if self.weight is None else self.weight.to(logits.device)
        losses = ops.capped_cross_entropy(
            logits,
            torch.cat([y] * len(halves)),
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            weight=weight,
        )
        sums = losses.unflatten(0, (len(halves), len(x))).flatten(1).sum(1)
        total = torch.stack([share * sums[i] for i, (share, _) in enumerate(halves)]).sum()
        return total / self._count(y, logits.shape[1], weight)

    def _count(self, y: Tensor, classes: int, weight: Tensor | None) -> Tensor:
        counted = y != ignored_label(self.ignore_index, classes)
        count = (counted if weight is None else weight[y * counted] * counted).sum()
        if self.across_ranks:
            count = ranks.sum_over_ranks(count) / ranks.world_size()
        return count.where(count > 0, 1)


class SharedAdversarialLoss(MixedLoss):
    """`criterion(x, y).backward()` in place of `cross_entropy(model(x), y).backward()`.

    The model makes one pass, in its own mode and precision, over the clean and perturbed images.

    Args:
        model: As you train it: DDP and `torch.compile` wrappers are fine.
        eps: The l-infinity radius, in pixel units.
        sharedness: Images that share a perturbation; 1 is ordinary adversarial training.
        sigma: The weight of the perturbed images' loss. At 0 or 1 the unused half is dropped.
        label_smoothing, weight, ignore_index: As in `cross_entropy`.
        **adversary: Further options of `HeapAdversary`, such as `steps`, `mean` and `std`.
    """

    def __init__(
        self,
        model: nn.Module,
        eps: float,
        sharedness: int = 64,
        sigma: float = 0.7,
        *,
        label_smoothing: float = 0.1,
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        across_ranks: bool = False,
        **adversary: Any,
    ) -> None:
        both: dict[str, Any] = {"ignore_index": ignore_index, "across_ranks": across_ranks}
        self.adversary = HeapAdversary(model, eps, sharedness, **both, **adversary)
        super().__init__(
            model, self.adversary, sigma, label_smoothing=label_smoothing, weight=weight, **both
        )

    @property
    def execution(self) -> Execution | None:
        """Which path the adversary last took, and why."""
        return self.adversary.execution
