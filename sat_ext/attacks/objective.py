"""What an attack climbs."""

import math
from dataclasses import dataclass

from torch import Tensor

from sat_ext import ops
from sat_ext.runtime.model import fit_to_labels

PAPER_CAP = -math.log(0.2)


@dataclass(frozen=True)
class CappedLoss:
    """The paper's loss: cross-entropy, capped so that a few images cannot take all of the budget.

    It is summed, not averaged: a mean over many pixels flushes fp16 gradients to zero.
    """

    cap: float | None = PAPER_CAP
    ignore_index: int | None = None

    def __call__(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = fit_to_labels(logits, y.shape[1:])
        _, grad = ops.capped_cross_entropy_with_grad(
            logits, y, self.cap, ignore_index=self.ignore_index
        )
        return logits, grad
