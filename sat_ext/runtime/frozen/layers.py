"""The fused layers of a frozen model. Their backward passes give input gradients only."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext import ops
from sat_ext.runtime.frozen.convolutions import Convolution, Geometry, convolution

CHANNELS_LAST = torch.channels_last


@dataclass
class Pass:
    """What the layers share during one forward and backward pass."""

    source: Tensor
    """The tensor that is differentiated: one row for each `group` images."""
    group: int = 1
    live: Tensor | None = None
    """The images whose gradient is not zero, if they are few enough to be worth picking out."""


@dataclass(frozen=True)
class Norm:
    """The tensors of a BatchNorm in eval mode."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


class FusedConv(nn.Module):
    """`relu(norm(conv(x)) + residual)`, where all but the convolution is optional."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        assert not isinstance(conv.padding, str)
        self.geometry = Geometry(conv.stride, conv.padding, conv.dilation, conv.groups)
        self.tensors = (conv.weight, conv.bias)
        self.norm: Norm | None = None
        self.relu = False
        self.forks = False
        """Return the output twice, so that its two gradients are added in the ReLU's own pass."""
        self.shortcut: FusedConv | None = None
        """The residual's convolution. This one adds both biases, which saves that one a pass."""
        self.is_shortcut = False
        self.kernel: Convolution

    def refresh(self, dtype: torch.dtype) -> None:
        """Fold the user's weights as they are now."""
        weight = self.tensors[0]
        scale, bias = self._fold()
        if self.shortcut is not None:
            bias = bias + self.shortcut._fold()[1]
        folded = torch.empty_like(weight, dtype=dtype, memory_format=CHANNELS_LAST)
        torch.mul(weight, scale.view(-1, 1, 1, 1), out=folded)
        self.kernel = convolution(
            folded, None if self.is_shortcut else bias.to(dtype), self.geometry
        )

    def _fold(self) -> tuple[Tensor, Tensor]:
        """The factor on each output channel, and what is then added to it."""
        (weight, bias), norm = self.tensors, self.norm
        if norm is None:
            return weight.new_ones(1), weight.new_zeros(len(weight)) if bias is None else bias
        scale = (norm.variance + norm.eps).rsqrt_()
        if norm.weight is not None:
            scale *= norm.weight
        shift = (-norm.mean if bias is None else bias - norm.mean).mul_(scale)
        return scale, shift if norm.bias is None else shift.add_(norm.bias)

    def forward(self, state: Pass, x: Tensor, residual: Tensor | None = None) -> Any:
        return _Convolve.apply(self, state, x, residual, None)

    def read(self, x: Tensor) -> Tensor:
        """An input as the kernel wants it."""
        return _laid_out(x, self.kernel.weight.dtype)

    def pull(self, grad: Tensor, size: torch.Size, state: Pass) -> Tensor:
        """From the gradient of the convolution's output to that of its input."""
        if state.live is None:
            return self.kernel.backward(grad, size)
        # As NHWC, an image is one run of memory, which the indexing kernels copy whole.
        some = grad.permute(0, 2, 3, 1).index_select(0, state.live).permute(0, 3, 1, 2)
        some = self.kernel.backward(some, size).permute(0, 2, 3, 1)
        whole = some.new_zeros((len(grad), *some.shape[1:]))
        return whole.index_copy_(0, state.live, some).permute(0, 3, 1, 2)


class Stem(FusedConv):
    """The one convolution that reads the image, with the per-channel affine steps before it.

    All of that is linear, so a heap's gradients are summed before its backward pass, not after.
    That pass ends in three channels, which libraries run poorly; it shrinks by the heap's size.
    """

    def __init__(self, conv: nn.Conv2d, affine: nn.Module) -> None:
        super().__init__(conv)
        self.affine = affine
        self.channels = conv.in_channels

    def refresh(self, dtype: torch.dtype) -> None:
        super().refresh(dtype)
        zeros = self.tensors[0].new_zeros(1, self.channels, 1, 1)
        self.offset = self.affine(zeros.clone())
        self.slope = self.affine(zeros + 1) - self.offset

    def forward(self, state: Pass, x: Tensor, residual: Tensor | None = None) -> Any:
        return _Convolve.apply(self, state, state.source, residual, x.detach())

    def read(self, x: Tensor) -> Tensor:
        # Not folded into the weights: the mean would leak into the zero padding, and centring
        # before rounding keeps more of each pixel.
        out = torch.empty_like(x, dtype=self.kernel.weight.dtype, memory_format=CHANNELS_LAST)
        return torch.addcmul(self.offset, x, self.slope, out=out)

    def pull(self, grad: Tensor, size: torch.Size, state: Pass) -> Tensor:
        if state.group > 1:
            grad = ops.heap_sum(grad, state.group, skip_nonfinite=True).to(grad.dtype)
        grad = self.kernel.backward(grad, size)
        return torch.mul(grad, self.slope, out=torch.empty_like(state.source))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layer: FusedConv,
        state: Pass,
        x: Tensor,
        residual: Tensor | None,
        images: Tensor | None,
    ) -> Any:
        ctx.layer, ctx.state, ctx.size = layer, state, x.shape[2:]
        ctx.set_materialize_grads(False)
        x = layer.read(x if images is None else images)
        if residual is not None:
            residual = _laid_out(residual, x.dtype)
        y = layer.kernel.forward(x, residual, layer.relu)
        if layer.relu:
            # The output is its own mask, and the only thing kept: a packed copy would cost a pass.
            ctx.save_for_backward(y)
        return (y, y.detach()) if layer.forks else y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        given = [_laid_out(grad, layer.kernel.weight.dtype) for grad in grads if grad is not None]
        if not given:
            return (None,) * 5
        grad = relu_backward(ctx.saved_tensors[0], *given) if layer.relu else given[0]
        wants_x, wants_residual = ctx.needs_input_grad[2:4]
        pulled = layer.pull(grad, ctx.size, ctx.state) if wants_x else None
        return None, None, pulled, grad if wants_residual else None, None


def relu_backward(output: Tensor, grad: Tensor, other: Tensor | None = None) -> Tensor:
    return torch.ops.aten.threshold_backward(grad if other is None else grad + other, output, 0)


def _laid_out(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous(memory_format=CHANNELS_LAST)
