"""TRADES (Zhang et al. 2019), with any sharedness."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sat_ext.defenses.shared import SharedAdversarialLoss
from sat_ext.runtime.model import rows_of
from sat_ext.tasks import Task
from sat_ext.threats import Ball


class TradesLoss(SharedAdversarialLoss):
    """`loss(x) + beta * KL(p(x) || p(perturbed x))`, where the adversary climbs that divergence.

    For segmentation the divergence is the mean over all pixels, labelled or not. A task with its
    own loss has that in place of the divergence, with the clean output as the target.
    """

    command_defaults: ClassVar = {"eps": 8 / 255}

    def __init__(
        self,
        model: nn.Module,
        eps: float | None = None,
        sharedness: int = 1,
        beta: float = 6.0,
        *,
        steps: int = 10,
        step_size: float | None = None,
        **options: Any,
    ) -> None:
        options |= {"steps": steps, "step_size": step_size}
        super().__init__(model, eps, sharedness, 0.5, cap=None, **options)
        if not beta >= 0:
            raise ValueError(f"beta must be zero or positive, not {beta}")
        self.beta = beta

    @property
    def shares(self) -> tuple[float, float]:
        return 1.0, self.beta

    def perturb(self, x: Tensor, y: Any, ball: Ball) -> Tensor:
        clean = self.infer(x)
        if self.task.is_cross_entropy:
            # Against these labels, the cross-entropy has the gradient of the divergence.
            return self.adversary.perturb(x, _log_p(clean).exp())
        # Broadcasting would hide the mistake, and train on a loss that means nothing.
        fits = all(shape in _shapes(clean) for shape in _shapes(y))
        if not fits and type(self.task).predict is Task.predict:
            raise ValueError(
                f"trades takes the clean output as a target, but its shapes {_shapes(clean)} are "
                f"not the labels' {_shapes(y)}: give the task a predict(output) that makes a label"
            )
        return self.adversary.perturb(x, self.task.predict(clean))

    def loss(self, output: Any, y: Any) -> Tensor:
        half = _shapes(y)[0][0]
        clean, perturbed = rows_of(output, slice(half)), rows_of(output, slice(half, None))
        sums, counts = self.task.training_loss(clean, y, self.label_smoothing, self.weight)
        loss = self.mean(sums.sum(), counts.sum())
        if not (self.beta and half):
            return loss
        if not self.task.is_cross_entropy:
            return loss + self.beta * self.task.loss(perturbed, self.task.predict(clean)).mean()
        clean, perturbed = _log_p(clean), _log_p(perturbed)
        return loss + self.beta * (clean.exp() * (clean - perturbed)).sum(1).mean()


def _shapes(parts: Any) -> list[list[int]]:
    return [list(part.shape) for part in tree_leaves(parts) if getattr(part, "ndim", 0)]


def _log_p(logits: Tensor) -> Tensor:
    return logits.log_softmax(1, torch.promote_types(logits.dtype, torch.float32))
