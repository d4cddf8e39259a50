"""What an attack climbs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sat_ext import ops
from sat_ext.ops.arguments import ignored_label
from sat_ext.runtime.model import fit_to_labels

PAPER_CAP = -math.log(0.2)
# A margin is taken against a soft maximum of the other classes, this sharp.
_SHARPNESS = 8.0
# The head start, in margins, that makes a lure the best other class.
_LURE = 3.0
_TINY = 1e-30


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


@dataclass(frozen=True)
class EvaluationLoss:
    """Cross-entropy as published universal attacks use it: climbed, or descended to a target."""

    cap: float | None
    ignore_index: int | None
    targeted: bool

    def __call__(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = fit_to_labels(logits, y.shape[1:])
        cap: Tensor | float | None = None if self.targeted else self.cap
        if self.cap is not None and not self.targeted and math.log(logits.shape[1]) > self.cap:
            # Among this many classes, a label past the cap can still be the top one.
            cap = torch.where(logits.max(1).indices == y, math.inf, self.cap)
        _, grad = ops.capped_cross_entropy_with_grad(logits, y, cap, ignore_index=self.ignore_index)
        return logits, grad.neg_() if self.targeted else grad


@dataclass(frozen=True)
class MarginLoss:
    """A smooth count of the mistakes, which does not depend on the scale of the logits.

    The margin is how far the best other class leads the label, in units of `scale`, or how far a
    target leads the rest. It pulls with the weight `s(-m) * (tail + (1 - tail) * s(m))`, for the
    sigmoid `s` and `m = margin / width`. With a small tail only images near the decision boundary
    count; with a tail of 1, all that are not yet fooled. A `lure` other than -1 is the one class
    that an image is drawn towards.
    """

    scale: float
    """The model's usual gap between its two best classes."""
    probabilities: bool
    """The model ends in a softmax."""
    ignore_index: int | None
    targeted: bool

    @classmethod
    def of(cls, output: Tensor, ignore_index: int | None, targeted: bool) -> "MarginLoss":
        """Calibrated on the model's output for some clean images."""
        output = output.float()
        probabilities = bool(output.min() >= 0 and (output.sum(1) - 1).abs().max() < 0.02)
        best = cls(1.0, probabilities, None, False)._scaled(output).topk(2, dim=1).values
        gap = float((best[:, 0] - best[:, 1]).nan_to_num(0, 0, 0).mean())
        return cls(gap or 1.0, probabilities, ignore_index, targeted)

    def __call__(
        self, logits: Tensor, y: Tensor, width: Tensor, tail: Tensor, lure: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = self._scaled(fit_to_labels(logits, y.shape[1:])) * _SHARPNESS
        column = (-1, *[1] * (y.ndim - 1))
        width, tail, lure = (t.to(logits.dtype).view(column) for t in (width, tail, lure))
        classes = torch.arange(logits.shape[1], device=y.device).view(column)
        lured = logits.detach() + (classes == lure[:, None]) * (_LURE * _SHARPNESS)
        loss, grad = ops.capped_cross_entropy_with_grad(lured, y, ignore_index=self.ignore_index)
        # The cross-entropy holds the margin, and its gradient is the margin's times `missing`.
        missing = -torch.expm1(-loss).clamp_(max=-_TINY)
        margin = (loss + missing.log()) / _SHARPNESS - _LURE * (lure >= 0)
        fooled = torch.sigmoid(margin / (-width if self.targeted else width))
        weight = (1 - fooled) * torch.lerp(fooled, torch.ones_like(fooled), tail) / missing
        return logits, grad.mul_((-weight if self.targeted else weight).unsqueeze(1))

    def successes(self, logits: Tensor, y: Tensor) -> Tensor:
        """The successes counted smoothly and exactly, and the number of labels that count."""
        logits = self._scaled(fit_to_labels(logits, y.shape[1:]))
        counted = y != ignored_label(self.ignore_index, logits.shape[1])
        label = (y * counted).unsqueeze(1)
        margin = logits.scatter(1, label, -math.inf).amax(1) - logits.gather(1, label)[:, 0]
        margin = (-margin if self.targeted else margin).nan_to_num(0)[counted]
        return torch.stack([torch.sigmoid(margin / 0.05).sum(), (margin > 0).sum(), counted.sum()])

    def _scaled(self, output: Tensor) -> Tensor:
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        return (output.clamp_min(_TINY).log() if self.probabilities else output) / self.scale
