"""Ops on heaps: runs of `sharedness` consecutive images that share one perturbation.

With N images there are H = ceil(N / sharedness) heaps, and the last may be short.
"""

from typing import Any

import torch
from torch import Tensor

from sat_ext.ops import reference
from sat_ext.ops.arguments import Bounds, Value, join, require_constant, split, wide_dtype, write
from sat_ext.ops.library import native


def heap_sum(
    grad: Tensor, sharedness: int, *, skip_nonfinite: bool = False, out: Tensor | None = None
) -> Tensor:
    """[N, ...] -> [H, ...]: `stack([heap.sum(0) for heap in grad.split(sharedness)])`.

    The result is fp32 (fp64 for fp64), in the layout of `grad`. With `skip_nonfinite`, NaN and
    infinite elements count as 0. Differentiable, except into `out`.
    """
    if out is not None:
        write(_heap_sum_out, {"out": out}, grad, sharedness, skip_nonfinite)
        return out
    if grad.requires_grad and torch.is_grad_enabled():
        return _HeapSum.apply(grad, sharedness, skip_nonfinite)
    return _HeapSum.forward(grad, sharedness, skip_nonfinite)


@native
def _heap_sum_out(out: Tensor, grad: Tensor, sharedness: int, skip_nonfinite: bool) -> None:
    reference.heap_sum(grad, sharedness, skip_nonfinite=skip_nonfinite, out=out)


class _HeapSum(torch.autograd.Function):
    @staticmethod
    def forward(grad: Tensor, sharedness: int, skip_nonfinite: bool) -> Tensor:
        if sharedness < 1:
            raise ValueError(f"sharedness must be at least 1, not {sharedness}")
        if grad.dim() == 0:
            raise ValueError("grad needs a batch dimension")
        heaps = (grad.shape[0] + sharedness - 1) // sharedness
        out = torch.empty_like(grad[:heaps], dtype=wide_dtype(grad))
        _heap_sum_out(out, grad, sharedness, skip_nonfinite)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        grad, ctx.sharedness, skip_nonfinite = inputs
        ctx.rows, ctx.dtype = grad.shape[0], grad.dtype
        ctx.save_for_backward(grad if skip_nonfinite else None)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (grad,) = ctx.saved_tensors
        result = reference.spread(upstream.to(ctx.dtype), ctx.sharedness, ctx.rows)
        return result if grad is None else result.where(grad.isfinite(), 0), None, None


def heap_apply(
    x: Tensor,
    delta: Tensor,
    sharedness: int,
    *,
    bounds: Bounds = (0.0, 1.0),
    out: Tensor | None = None,
) -> Tensor:
    """x [N, ...], delta [H, ...] -> [N, ...]: `(x[n] + delta[n // sharedness]).clamp(*bounds)`.

    The result has the dtype and layout of `x` and is differentiable, with no gradient where a pixel
    was clipped. `out` may have any float dtype and layout, and takes no part in autograd.
    """
    if out is not None:
        write(_heap_apply_out, {"out": out}, x, delta, sharedness, values=bounds)
        return out
    low, high = bounds
    require_constant("bounds[0]", low)
    require_constant("bounds[1]", high)
    if (x.requires_grad or delta.requires_grad) and torch.is_grad_enabled():
        return _HeapApply.apply(x, delta, sharedness, low, high)
    return _applied(x, delta, sharedness, low, high)


@native
def _heap_apply_out(out: Tensor, x: Tensor, delta: Tensor, sharedness: int, *pairs: Any) -> None:
    low, high = join(*pairs)
    reference.heap_apply(x, delta, sharedness, bounds=(low, high), out=out)


def _applied(x: Tensor, delta: Tensor, sharedness: int, low: Value, high: Value) -> Tensor:
    out = torch.empty_like(x)
    _heap_apply_out(out, x, delta, sharedness, *split(low), *split(high))
    return out


class _HeapApply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, delta: Tensor, sharedness: int, low: Any, high: Any) -> Tensor:
        out, ctx.sharedness = _applied(x, delta, sharedness, low, high), sharedness
        (low, ctx.low), (high, ctx.high) = split(low), split(high)
        ctx.save_for_backward(x, delta, low, high)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, delta, low, high = ctx.saved_tensors
        bounds = join(low, ctx.low, high, ctx.high)
        total, low, high = reference.shifted(x.detach(), delta.detach(), ctx.sharedness, bounds)
        grad_x = upstream.where((total >= low) & (total <= high), 0)
        grad_delta = None
        if ctx.needs_input_grad[1]:
            grad_delta = heap_sum(grad_x, ctx.sharedness).to(delta.dtype)
        return grad_x, grad_delta, None, None, None


def sign_step_(delta: Tensor, grad: Tensor, step_size: Value, eps: Value) -> Tensor:
    """`delta = (delta + step_size * grad.sign()).clamp(-eps, eps)`, in place. Returns `delta`.

    `grad` has the shape of `delta`, and its NaN and infinite elements count as 0.
    """
    write(_sign_step_, {"delta": delta}, grad, values=(step_size, eps))
    return delta


@native
def _sign_step_(delta: Tensor, grad: Tensor, *pairs: Any) -> None:
    reference.sign_step_(delta, grad, *join(*pairs))


def linf_clip_(delta: Tensor, eps: Value) -> Tensor:
    """`delta.clamp_(-eps, eps)`. Returns `delta`."""
    write(_linf_clip_, {"delta": delta}, values=(eps,))
    return delta


@native
def _linf_clip_(delta: Tensor, *pair: Any) -> None:
    reference.linf_clip_(delta, *join(*pair))


def heap_step_(
    delta: Tensor,
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    sharedness: int,
    step_size: Value,
    eps: Value,
    *,
    bounds: Bounds = (0.0, 1.0),
) -> None:
    """One attack step in one pass over memory, for delta [H, ...] and the rest [N, ...]:

        sign_step_(delta, heap_sum(grad, sharedness, skip_nonfinite=True), step_size, eps)
        heap_apply(x, delta, sharedness, bounds=bounds, out=x_adv)

    `x` is the batch for the next forward pass. `x_adv` is only written, and overlaps no input.
    """
    outputs = {"delta": delta, "x_adv": x_adv}
    write(_heap_step_, outputs, x, grad, sharedness, values=(step_size, eps, *bounds))


@native
def _heap_step_(
    delta: Tensor, x_adv: Tensor, x: Tensor, grad: Tensor, sharedness: int, *pairs: Any
) -> None:
    step_size, eps, low, high = join(*pairs)
    reference.heap_step_(delta, x_adv, x, grad, sharedness, step_size, eps, bounds=(low, high))
