"""Steps inside an l2 ball. Each row of `delta` is `scale * z`, and its ball is `|z| <= eps`.

`scale` broadcasts to `delta`, which becomes 0 where it is 0. `eps` and `step_size` have at most one
value for each row.
"""

from typing import Any

import torch
from torch import Tensor

from sat_ext.ops import reference
from sat_ext.ops.arguments import Bounds, Value, join, wide_dtype, write
from sat_ext.ops.library import native


def l2_clip_(delta: Tensor, eps: Value, *, scale: Tensor | None = None) -> Tensor:
    """`z *= min(1, eps / |z|)`, in place. Returns `delta`."""
    return _move(delta, None, (None, None), 1, scale, 0.0, eps, 0.0, 1.0)


def l2_step_(
    delta: Tensor, grad: Tensor, step_size: Value, eps: Value, *, scale: Tensor | None = None
) -> Tensor:
    """`z += step_size * u / |u|` with `u = scale * grad`, and then `l2_clip_`. Returns `delta`.

    NaN and infinite elements of `grad` count as 0, and a row without a gradient takes no step.
    """
    return _move(delta, None, (None, grad), 1, scale, step_size, eps, 0.0, 1.0)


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
    """`heap_step_` with `l2_step_` in place of `sign_step_`, in two passes over memory."""
    _move(delta, x_adv, (x, grad), sharedness, scale, step_size, eps, *bounds)


def _move(
    delta: Tensor, x_adv: Any, batches: Any, sharedness: int, scale: Any, *values: Value
) -> Tensor:
    # As csrc/core/l2.cpp asks: room for the parts of the norms, and for the heaps' gradients.
    size = 64 * (sum(delta.shape[:1]) + 2048)
    if sharedness > 1:
        size += delta.numel() * wide_dtype(delta, x_adv, *batches).itemsize
    workspace = delta.new_empty(size, dtype=torch.uint8)
    outputs = {"delta": delta, "x_adv": x_adv, "workspace": workspace}
    write(_l2_move_, outputs, *batches, sharedness, scale, values=values)
    return delta


@native
def _l2_move_(delta: Tensor, x_adv: Tensor | None, workspace: Tensor, *arguments: Any) -> None:
    x, grad, sharedness, scale, *pairs = arguments
    step_size, eps, low, high = join(*pairs)
    if x_adv is not None:
        reference.l2_heap_step_(
            delta, x_adv, x, grad, sharedness, step_size, eps, scale=scale, bounds=(low, high)
        )
    elif grad is not None:
        reference.l2_step_(delta, grad, step_size, eps, scale=scale)
    else:
        reference.l2_clip_(delta, eps, scale=scale)
