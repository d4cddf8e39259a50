"""The passes of a frozen model that convolution libraries leave behind.

They serve `sat_ext.accelerator`: batches are [N, C, H, W], dense, channels-last, and float32,
bfloat16 or float16, and none of the ops takes part in autograd.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sat_ext.ops import reference
from sat_ext.ops.library import native


class Pooling(NamedTuple):
    """A pooling window, whose settings are each a pair for the height and the width."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]


MAX_WINDOW = 15
"""The largest size and stride of a pooling window, whose places bfloat16 must number exactly."""


def scale_relu(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`relu(x * scale + shift)`, with float32 [C] factors and terms: BatchNorm and ReLU."""
    out = torch.empty_like(x)
    _scale_relu_out(out, x, scale, shift)
    return out


@native
def _scale_relu_out(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> None:
    out.copy_(reference.scale_relu(x, scale, shift))


def relu_backward(
    output: Tensor, grad: Tensor, other: Tensor | None = None, *, scale: Tensor | None = None
) -> Tensor:
    """`where(output <= 0, 0, (grad + other) * scale)`, for a ReLU whose output has two readers."""
    out = torch.empty_like(output)
    _relu_backward_out(out, output, grad, other, scale)
    return out


@native
def _relu_backward_out(
    out: Tensor, output: Tensor, grad: Tensor, other: Tensor | None, scale: Tensor | None
) -> None:
    out.copy_(reference.relu_backward(output, grad, other, scale=scale))


def relu_max_pool(x: Tensor, pooling: Pooling, ceil_mode: bool = False) -> tuple[Tensor, Tensor]:
    """`max_pool2d(relu(x))`, and each winner's place in its window, from 1; 0 if none is > 0."""
    axes = zip(x.shape[2:], *pooling, strict=True)
    out = _empty_batch(x, [_count_windows(*axis, ceil_mode) for axis in axes])
    winners = torch.empty_like(out)
    _relu_max_pool_out(out, winners, x, *pooling)
    return out, winners


@native
def _relu_max_pool_out(out: Tensor, winners: Tensor, x: Tensor, *pooling: Sequence[int]) -> None:
    height, width = out.shape[2:]
    pooled, places = reference.relu_max_pool(x, pooling, ceil_mode=True)
    out.copy_(pooled[..., :height, :width])
    winners.copy_(places[..., :height, :width])


def relu_max_pool_backward(
    winners: Tensor, grad: Tensor, pooling: Pooling, size: Sequence[int]
) -> Tensor:
    """The gradient of `relu_max_pool`'s input, whose height and width were `size`."""
    out = _empty_batch(grad, size)
    _relu_max_pool_backward_out(out, winners, grad, *pooling)
    return out


@native
def _relu_max_pool_backward_out(
    out: Tensor, winners: Tensor, grad: Tensor, *pooling: Sequence[int]
) -> None:
    out.copy_(reference.relu_max_pool_backward(winners, grad, pooling, out.shape[2:]))


def _count_windows(inputs: int, size: int, stride: int, padding: int, ceil_mode: bool) -> int:
    count = (inputs + 2 * padding - size + (stride - 1) * ceil_mode) // stride + 1
    if count < 1:
        raise ValueError(f"a side of {inputs} is too small for a pooling window of {size}")
    return count - ((count - 1) * stride >= inputs + padding)  # No window starts in padding.


def _empty_batch(like: Tensor, size: Sequence[int]) -> Tensor:
    shape = (*like.shape[:2], *size)
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )
