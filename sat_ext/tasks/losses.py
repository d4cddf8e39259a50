"""The objectives that attacks climb on class logits, each with its gradient from one fused pass.

They are summed, not averaged: a mean over many pixels flushes fp16 gradients to zero.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sat_ext import ops
from sat_ext.ops.arguments import ignored_label
from sat_ext.tasks.logits import aligned, class_labels

PAPER_CAP = -math.log(0.2)
# A margin is taken against a soft maximum of the other classes, this sharp.
_SHARPNESS = 8.0
# The head start, in margins, that makes a chosen class the best of the other classes.
_HEAD_START = 3.0
_TINY = 1e-30


@dataclass(frozen=True)
class CrossEntropy:
    """The paper's loss, capped so that a few images cannot take the whole perturbation."""

    cap: float | None
    ignore_index: int | None
    targeted: bool = False
    """Descend towards the labels instead, without a cap."""
    until_fooled: bool = False
    """Among many classes a label past the cap can still be the top one: keep its gradient."""

    def __call__(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = aligned(logits, y)
        cap: Tensor | float | None = None if self.targeted else self.cap
        if self.until_fooled and cap is not None and math.log(logits.shape[1]) > cap:
            cap = torch.where(logits.max(1).indices == class_labels(y), math.inf, cap)
        if y.is_floating_point():
            grad = _soft_gradient(logits.detach(), y, cap)
        else:
            _, grad = ops.capped_cross_entropy_with_grad(
                logits, y, cap, ignore_index=self.ignore_index
            )
        return logits, grad.neg_() if self.targeted else grad


def _soft_gradient(logits: Tensor, y: Tensor, cap: Tensor | float | None) -> Tensor:
    """The cap applies to the divergence, since soft labels have a loss even when they are met."""
    log_p = logits.log_softmax(1, torch.promote_types(logits.dtype, torch.float32))
    grad = log_p.exp() - y
    if cap is not None:
        grad *= ((torch.xlogy(y, y) - y * log_p).sum(1) <= cap).unsqueeze(1)
    return grad.to(logits.dtype)


@dataclass(frozen=True)
class MarginLoss:
    """A smooth count of the mistakes, which does not depend on the scale of the logits.

    The margin is how far the best other class leads the label, in units of `scale`, or how far a
    target leads the rest. Its gradient has the weight `s(-m) * (tail + (1 - tail) * s(m))`, for the
    sigmoid `s` and `m = margin / width`. With a small tail only images near the decision boundary
    count; with a tail of 1, all that are not yet fooled. A `target_class` other than -1 is the one
    class that an image is driven towards.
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
        best = cls(1.0, probabilities, None, False).logits(output).topk(2, dim=1).values
        gap = float((best[:, 0] - best[:, 1]).nan_to_num(0, 0, 0).mean())
        return cls(gap or 1.0, probabilities, ignore_index, targeted)

    def __call__(
        self, output: Tensor, y: Tensor, width: Tensor, tail: Tensor, target_class: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits, y = self.logits(aligned(output, y)) * _SHARPNESS, class_labels(y)
        column = (-1, *[1] * (y.ndim - 1))
        width, tail, chosen = (t.to(logits.dtype).view(column) for t in (width, tail, target_class))
        classes = torch.arange(logits.shape[1], device=y.device).view(column)
        biased = logits.detach() + (classes == chosen[:, None]) * (_HEAD_START * _SHARPNESS)
        loss, grad = ops.capped_cross_entropy_with_grad(biased, y, ignore_index=self.ignore_index)
        # The cross-entropy holds the margin, and its gradient is the margin's times `missing`.
        missing = -torch.expm1(-loss).clamp_(max=-_TINY)
        margin = (loss + missing.log()) / _SHARPNESS - _HEAD_START * (chosen >= 0)
        fooled = torch.sigmoid(margin / (-width if self.targeted else width))
        weight = (1 - fooled) * torch.lerp(fooled, torch.ones_like(fooled), tail) / missing
        return logits, grad.mul_((-weight if self.targeted else weight).unsqueeze(1))

    def smooth_success(self, output: Tensor, y: Tensor) -> Tensor:
        """The successes with near misses counted in part, which ranks candidates on few images."""
        logits, y = self.logits(aligned(output, y)), class_labels(y)
        counted = y != ignored_label(self.ignore_index, logits.shape[1])
        label = (y * counted).unsqueeze(1)
        margin = logits.scatter(1, label, -math.inf).amax(1) - logits.gather(1, label)[:, 0]
        margin = (-margin if self.targeted else margin).nan_to_num(0)
        return (torch.sigmoid(margin / 0.05) * counted).sum()

    def logits(self, output: Tensor) -> Tensor:
        """The output as logits whose usual gap is 1."""
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        return (output.clamp_min(_TINY).log() if self.probabilities else output) / self.scale
