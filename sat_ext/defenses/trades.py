"""TRADES (Zhang et al. 2019), with any sharedness."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sat_ext.defenses.shared import SharedAdversarialLoss
from sat_ext.tasks import Classification
from sat_ext.threats import Ball


class TradesLoss(SharedAdversarialLoss):
    """`loss(x) + beta * KL(p(x) || p(perturbed x))`, where the adversary climbs that divergence.

    For segmentation the divergence is the mean over all pixels, labelled or not.
    """

    recipe: ClassVar = {"eps": 8 / 255}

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
        if not isinstance(self.task, Classification):
            raise TypeError("trades compares class probabilities, which this task does not have")
        if not beta >= 0:
            raise ValueError(f"beta must be zero or positive, not {beta}")
        self.beta = beta

    @property
    def shares(self) -> tuple[float, float]:
        return 1.0, self.beta

    def perturb(self, x: Tensor, y: Tensor, ball: Ball) -> Tensor:
        # Against these labels, the cross-entropy has the gradient of the divergence.
        return self.adversary.perturb(x, _log_p(self.infer(x)).exp())

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        sums, counts = self.task.training_loss(
            output[: len(y)], y, self.label_smoothing, self.weight
        )
        loss = self.mean(sums.sum(), counts.sum())
        if len(output) == len(y):
            return loss
        clean, perturbed = _log_p(output).chunk(2)
        return loss + self.beta * (clean.exp() * (clean - perturbed)).sum(1).mean()


def _log_p(logits: Tensor) -> Tensor:
    return logits.log_softmax(1, torch.promote_types(logits.dtype, torch.float32))
