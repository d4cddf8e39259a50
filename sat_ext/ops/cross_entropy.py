"""Cross-entropy for each example or pixel, with a cap."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sat_ext.ops import reference
from sat_ext.ops.arguments import Value, ignored_label, join, require_constant, split, wide_dtype
from sat_ext.ops.library import native


def capped_cross_entropy(
    logits: Tensor,
    target: Tensor,
    cap: Value | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    weight: Tensor | None = None,
) -> Tensor:
    """logits [N, C, ...], target [N, ...] -> [N, ...]: `cross_entropy(reduction="none")`, capped.

    Where the plain cross-entropy (unsmoothed, unweighted) exceeds `cap`, the loss is
    `weight[target] * cap` and has no gradient. `cap` is a number, or a tensor of the target's rank
    that broadcasts. `weight` is [C]. The label 255 is ignored by default unless it is a class.

    The result is fp32 (fp64 for fp64), and once differentiable in `logits`. A label that is neither
    a class nor ignored is a ValueError on the CPU; on CUDA its loss is NaN and its gradient 0.
    """
    require_constant("cap", cap)
    require_constant("weight", weight)
    arguments = _arguments(logits, target, cap, ignore_index, label_smoothing, weight)
    if logits.requires_grad and torch.is_grad_enabled():
        return _CappedCrossEntropy.apply(*arguments)
    return _loss(None, None, *arguments)


def capped_cross_entropy_with_grad(
    logits: Tensor,
    target: Tensor,
    cap: Value | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`capped_cross_entropy` and the gradient of its sum, from one pass and outside autograd.

    The gradient has the dtype and layout of `logits`: pass it to `autograd.grad` as `grad_outputs`.
    """
    arguments = _arguments(logits.detach(), target, cap, ignore_index, label_smoothing, weight)
    grad = torch.empty_like(logits)
    return _loss(grad, None, *arguments), grad


def _arguments(
    logits: Tensor,
    target: Tensor,
    cap: Value | None,
    ignore_index: int | None,
    label_smoothing: float,
    weight: Tensor | None,
) -> tuple[Any, ...]:
    if logits.dim() < 2:
        raise ValueError(f"logits must have shape [N, C, ...], not {list(logits.shape)}")
    if weight is not None:
        weight = weight.to(wide_dtype(logits)).contiguous()
    ignored = ignored_label(ignore_index, logits.shape[1])
    caps = split(math.inf if cap is None else cap)
    return logits, target, weight, *caps, ignored, label_smoothing


def _loss(
    grad: Tensor | None, upstream: Tensor | None, logits: Tensor, target: Tensor, *options: Any
) -> Tensor:
    loss = logits.new_empty(target.shape, dtype=wide_dtype(logits))
    _capped_cross_entropy_out(loss, grad, upstream, logits, target, *options)
    return loss


@native
def _capped_cross_entropy_out(
    loss: Tensor, grad: Tensor | None, upstream: Tensor | None, *arguments: Any
) -> None:
    logits, target, weight, cap_tensor, cap, ignore_index, label_smoothing = arguments
    # A bad label gives NaN, as in the CUDA kernel. torch's own assert would leave CUDA unusable.
    target = target.long()
    bad = ((target < 0) | (target >= logits.shape[1])) & (target != ignore_index)
    value, gradient = reference.capped_cross_entropy_with_grad(
        logits,
        target.masked_fill(bad, ignore_index),
        *join(cap_tensor, cap),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        weight=weight,
    )
    loss.copy_(value.masked_fill(bad, math.nan))
    if grad is not None:
        grad.copy_(gradient if upstream is None else gradient * upstream.unsqueeze(1))


class _CappedCrossEntropy(torch.autograd.Function):
    """Saves no softmax: computing it again costs less than writing and reading it."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        cap_tensor: Tensor | None,
        cap: float,
        ignore_index: int,
        label_smoothing: float,
    ) -> Tensor:
        ctx.save_for_backward(logits, target, weight, cap_tensor)
        ctx.numbers = cap, ignore_index, label_smoothing
        return _loss(None, None, logits, target, weight, cap_tensor, *ctx.numbers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, *tensors = ctx.saved_tensors
        grad = torch.empty_like(logits)
        _loss(grad, upstream, logits, *tensors, *ctx.numbers)
        return grad, None, None, None, None, None, None
