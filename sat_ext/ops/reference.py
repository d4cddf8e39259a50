"""Each op in plain PyTorch, with the same signature. These do not check their arguments."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sat_ext.ops.arguments import Bounds, Value, ignored_label, wide_dtype


def spread(value: Tensor, sharedness: int, rows: int) -> Tensor:
    """[H, ...] -> [rows, ...]: for each image, the entry of its heap."""
    return value[torch.arange(rows, device=value.device) // sharedness]


def _like(value: Value, tensor: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(tensor.dtype)
    return tensor.new_full((), value)


def heap_sum(
    grad: Tensor, sharedness: int, *, skip_nonfinite: bool = False, out: Tensor | None = None
) -> Tensor:
    if out is not None:
        wide = grad.to(wide_dtype(grad, out))
        return out.copy_(heap_sum(wide, sharedness, skip_nonfinite=skip_nonfinite))
    grad = grad.to(wide_dtype(grad))
    if skip_nonfinite:
        grad = grad.nan_to_num(0.0, 0.0, 0.0)
    if len(grad) == 0:
        return grad.clone()
    return torch.stack([heap.sum(0) for heap in grad.split(sharedness)])


def shifted(
    x: Tensor, delta: Tensor, sharedness: int, bounds: Sequence[Value]
) -> tuple[Tensor, Tensor, Tensor]:
    """The images with their perturbations before clipping, and the two bounds for each."""
    total = x.to(wide_dtype(x, delta)) + spread(delta, sharedness, len(x))
    low, high = (
        spread(bound, sharedness, len(x)) if bound.dim() and len(bound) > 1 else bound
        for bound in (_like(bounds[0], total), _like(bounds[1], total))
    )
    return total, low, high


def heap_apply(
    x: Tensor,
    delta: Tensor,
    sharedness: int,
    *,
    bounds: Bounds = (0.0, 1.0),
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        return torch.clamp(*shifted(x, delta, sharedness, bounds)).to(x.dtype)
    return out.copy_(heap_apply(x.to(wide_dtype(x, delta, out)), delta, sharedness, bounds=bounds))


def linf_clip_(delta: Tensor, eps: Value) -> Tensor:
    wide = delta.to(wide_dtype(delta))
    return delta.copy_(wide.clamp(-_like(eps, wide), _like(eps, wide)))


def sign_step_(delta: Tensor, grad: Tensor, step_size: Value, eps: Value) -> Tensor:
    sign = grad.nan_to_num(0.0, 0.0, 0.0).sign().to(wide_dtype(delta, grad))
    return delta.copy_(linf_clip_(delta + _like(step_size, sign) * sign, eps))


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
    wide = wide_dtype(delta, x_adv, x, grad)
    sign_step_(delta, heap_sum(grad.to(wide), sharedness, skip_nonfinite=True), step_size, eps)
    heap_apply(x.to(wide), delta, sharedness, bounds=bounds, out=x_adv)


def _polar(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's norm and direction. Dividing by its largest element keeps the squares in range."""
    dims = list(range(1, rows.dim() + 1))
    top = rows[..., None].abs().amax(dims, keepdim=True)[..., 0]
    rows = rows / top.where(top != 0, 1)
    norm = rows[..., None].square().sum(dims, keepdim=True)[..., 0].sqrt()
    return top * norm, rows / norm.clamp(min=1)


def l2_clip_(delta: Tensor, eps: Value, *, scale: Tensor | None = None) -> Tensor:
    return l2_step_(delta, torch.zeros_like(delta), 0.0, eps, scale=scale)


def l2_step_(
    delta: Tensor, grad: Tensor, step_size: Value, eps: Value, *, scale: Tensor | None = None
) -> Tensor:
    if delta.numel() == 0:
        return delta
    z = delta.to(wide_dtype(delta, grad))
    u = grad.nan_to_num(0.0, 0.0, 0.0).to(z.dtype)
    if scale is not None:
        scale = scale.to(z.dtype)
        z = (z / scale).where(scale != 0, 0)
        u = scale * _polar(u.where(scale != 0, 0))[1]
    z = z + _like(step_size, z) * _polar(u)[1]
    norm, direction = _polar(z)
    z = z.where(norm <= _like(eps, z), _like(eps, z) * direction)
    return delta.copy_(z if scale is None else scale * z)


def l2_heap_step_(
    delta: Tensor,
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    sharedness: int,
    step_size: Value,
    eps: Value,
    *,
    scale: Tensor | None = None,
    bounds: Bounds = (0.0, 1.0),
) -> None:
    wide = wide_dtype(delta, x_adv, x, grad)
    total = heap_sum(grad.to(wide), sharedness, skip_nonfinite=True)
    l2_step_(delta, total, step_size, eps, scale=scale)
    heap_apply(x.to(wide), delta, sharedness, bounds=bounds, out=x_adv)


def capped_cross_entropy(
    logits: Tensor,
    target: Tensor,
    cap: Value | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    weight: Tensor | None = None,
) -> Tensor:
    logits, target = logits.to(wide_dtype(logits)), target.long()
    weight = None if weight is None else weight.to(logits.dtype)
    ignore = ignored_label(ignore_index, logits.shape[1])
    loss = F.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=ignore,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    if cap is None:
        return loss
    plain = F.cross_entropy(logits.detach(), target, ignore_index=ignore, reduction="none")
    cap = _like(cap, loss)
    ceiling = cap if weight is None else cap * weight[target.where(target != ignore, 0)]
    return torch.where(plain > cap, ceiling, loss)


def capped_cross_entropy_with_grad(
    logits: Tensor,
    target: Tensor,
    cap: Value | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    def total(z: Tensor) -> tuple[Tensor, Tensor]:
        loss = capped_cross_entropy(
            z,
            target,
            cap,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            weight=weight,
        )
        return loss.sum(), loss

    # In inference mode torch 2.11 would return zeros for the gradient.
    with torch.inference_mode(False), torch.no_grad():
        grad, loss = torch.func.grad(total, has_aux=True)(logits.detach())
    return loss, grad


def scale_relu(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (x * scale[:, None, None] + shift[:, None, None]).relu().to(x.dtype)


def relu_backward(
    output: Tensor, grad: Tensor, other: Tensor | None = None, *, scale: Tensor | None = None
) -> Tensor:
    total = grad.float() if other is None else grad.float() + other
    if scale is not None:
        total = total * scale[:, None, None]
    return total.masked_fill(output <= 0, 0).to(output.dtype)


def _window_corners(pooled: Tensor, pooling: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    _, stride, padding = pooling
    top, left = (
        torch.arange(pooled.shape[2 + d], device=pooled.device) * stride[d] - padding[d]
        for d in (0, 1)
    )
    return top[:, None], left


def relu_max_pool(
    x: Tensor, pooling: Sequence[Sequence[int]], ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    size, stride, padding = map(list, pooling)
    pooled, at = F.max_pool2d_with_indices(x.relu(), size, stride, padding, ceil_mode=ceil_mode)
    top, left = _window_corners(pooled, pooling)
    places = (at // x.shape[3] - top) * size[1] + at % x.shape[3] - left
    return pooled, (places + 1).masked_fill(pooled == 0, 0).to(x.dtype)


def relu_max_pool_backward(
    winners: Tensor, grad: Tensor, pooling: Sequence[Sequence[int]], size: Sequence[int]
) -> Tensor:
    top, left = _window_corners(grad, pooling)
    across, won, places = pooling[0][1], winners > 0, winners.long() - 1
    at = (top + places // across) * size[1] + left + places % across
    total = grad.new_zeros(*grad.shape[:2], size[0] * size[1], dtype=torch.float32)
    total.scatter_add_(2, (at * won).flatten(2), grad.float().where(won, 0).flatten(2))
    return total.unflatten(2, list(size)).to(grad.dtype)


def fold(
    weight: Tensor,
    steps: Sequence[tuple[str, Tensor | None, float]] = (),
    shortcut: Sequence[tuple[str, Tensor | None, float]] = (),
) -> tuple[Tensor, Tensor]:
    """The weight and bias of one of the layers that `sat_ext.ops.fold` takes, in float32."""
    scale, bias = weight.new_ones(len(weight)), weight.new_zeros(len(weight))
    for op, tensor, number in steps:
        operand = weight.new_full((), number) if tensor is None else tensor + number
        if op in ("add", "sub"):
            bias = bias + operand if op == "add" else bias - operand
        elif op == "mul":
            scale, bias = scale * operand, bias * operand
        else:
            divisor = operand.sqrt() if op == "div_sqrt" else operand
            scale, bias = scale / divisor, bias / divisor
    if shortcut:
        bias = bias + fold(scale, shortcut)[1]
    return weight * scale.view(-1, *[1] * (weight.ndim - 1)), bias
