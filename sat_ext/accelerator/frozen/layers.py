"""The fused layers of a frozen model. Their backward passes give input gradients only."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext import ops
from sat_ext.accelerator.frozen.convolutions import Convolution, Geometry, Refusals, convolution
from sat_ext.accelerator.frozen.weights import Refolded
from sat_ext.ops import layers as kernels
from sat_ext.ops.fold import Fold, Folded, Step


@dataclass
class Pass:
    """What the layers share during one forward and backward pass."""

    images: int
    source: Tensor
    """The tensor that is differentiated: one row for each `group` images."""
    group: int = 1
    live: Tensor | None = None
    """The images whose gradient is not zero, if they are few enough to be worth picking out."""


@dataclass
class Ending:
    """What follows a convolution within its layer."""

    relu: bool = False
    pooling: kernels.Pooling | None = None
    """Max-pooling, after the ReLU."""
    ceil_mode: bool = False
    forks: bool = False
    """Return the output twice, so that its two gradients are added in the ReLU's own pass."""


class FrozenLayer(Refolded, nn.Module):
    """Called with the `Pass` first, between `refold` and `release`."""

    def laid_out(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).contiguous(memory_format=torch.channels_last)


class NormRelu(FrozenLayer):
    """`relu(norm(x))` where no convolution can take it in, as in pre-activation networks."""

    def __init__(self, norm: list[Step]) -> None:
        super().__init__()
        assert norm[0].tensor is not None
        self.norm = Fold(torch.ones_like(norm[0].tensor), torch.float32, norm)

    def folds(self) -> list[Fold]:
        return [self.norm]

    def hold(self, *results: Folded) -> None:
        ((scale, shift),) = results
        assert shift is not None
        self.scale, self.shift = scale, shift

    def forward(self, state: Pass, x: Tensor) -> Tensor:
        return _NormRelu.apply(self, x)


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: NormRelu, x: Tensor) -> Tensor:
        y = kernels.scale_relu(layer.laid_out(x), layer.scale, layer.shift)
        ctx.layer = layer
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        (y,), layer = ctx.saved_tensors, ctx.layer
        return None, kernels.relu_backward(y, layer.laid_out(grad), scale=layer.scale)


class FusedConv(FrozenLayer):
    """`pool(relu(norm(conv(x)) + residual))`, where all but the convolution is optional."""

    kernel: Convolution

    def __init__(self, conv: nn.Conv2d, name: str) -> None:
        super().__init__()
        self.name = name
        self.refusals: Refusals = {}
        assert not isinstance(conv.padding, str)
        size = conv.weight.shape[2:]
        self.geometry = Geometry(size, conv.stride, conv.padding, conv.dilation, conv.groups)
        self.weight = conv.weight.detach()
        self.steps = [] if conv.bias is None else [Step("add", conv.bias)]
        """The bias, and then the steps of a BatchNorm."""
        self.ending = Ending()
        self.shortcut: FusedConv | None = None
        """The residual's convolution. This one adds both biases, which saves that one a pass."""
        self.is_shortcut = False

    def folds(self) -> list[Fold]:
        lent = () if self.shortcut is None else self.shortcut.steps
        return [Fold(self.weight, self.dtype, self.steps, lent, torch.channels_last)]

    def hold(self, *results: Folded) -> None:
        ((weight, bias),) = results
        bias = None if self.is_shortcut else bias
        self.kernel = convolution(weight, bias, self.geometry, self.refusals)

    def release(self) -> None:
        vars(self).pop("kernel", None)

    def forward(self, state: Pass, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None or residual.shape == self._output_shape(x):
            return _Convolve.apply(self, self.ending, state, x, residual, None)
        # The sum broadcasts at this image size, as it did not at the one that was traced.
        y = _Convolve.apply(self, Ending(), state, x, None, None) + residual
        y = y.relu() if self.ending.relu else y
        return (y, y) if self.ending.forks else y

    def _output_shape(self, x: Tensor) -> tuple[int, ...]:
        return len(x), len(self.weight), *self.geometry.output(x.shape[2:])

    def read(self, x: Tensor) -> Tensor:
        """An input as the kernel wants it."""
        return self.laid_out(x)

    def pull(self, grad: Tensor, image: Sequence[int], state: Pass) -> Tensor:
        """From the gradient of the convolution's output to that of its input."""
        if state.live is None or len(grad) != state.images:  # Rows may be patches, not images.
            return self.kernel.backward(grad, image)
        # As NHWC, an image is one run of memory, which the indexing kernels copy whole.
        some = grad.permute(0, 2, 3, 1).index_select(0, state.live).permute(0, 3, 1, 2)
        some = self.kernel.backward(some, image).permute(0, 2, 3, 1)
        whole = some.new_zeros((len(grad), *some.shape[1:]))
        return whole.index_copy_(0, state.live, some).permute(0, 3, 1, 2)


class Stem(FusedConv):
    """The one convolution that reads the image, with the per-channel affine steps before it.

    All of that is linear, so a heap's gradients are summed before its backward pass, not after.
    That pass ends in three channels, which libraries run poorly; it shrinks by the heap's size.
    """

    def __init__(self, conv: nn.Conv2d, name: str, affine: nn.Module) -> None:
        super().__init__(conv, name)
        self.affine = affine
        self.ones = self.weight.new_ones(conv.in_channels)

    def folds(self) -> list[Fold]:
        pairs = self.affine(self.ones.view(1, -1, 1, 1))
        steps = [_step(op, operand, self.ones) for op, operand in pairs]
        return [*super().folds(), Fold(self.ones, torch.float32, steps or [Step("add")])]

    def hold(self, *results: Folded) -> None:
        convolution, (slope, offset) = results
        super().hold(convolution)
        assert offset is not None
        self.slope, self.offset = slope.view(-1, 1, 1), offset.view(-1, 1, 1)

    def forward(self, state: Pass, x: Tensor, residual: Tensor | None = None) -> Any:
        return _Convolve.apply(self, self.ending, state, state.source, None, x.detach())

    def read(self, x: Tensor) -> Tensor:
        # Not folded into the weights: the mean would leak into the zero padding, and centring
        # before rounding keeps more of each pixel.
        out = torch.empty_like(x, dtype=self.dtype, memory_format=torch.channels_last)
        return torch.addcmul(self.offset, x, self.slope, out=out)

    def pull(self, grad: Tensor, image: Sequence[int], state: Pass) -> Tensor:
        slope = self.slope
        if state.group > 1:
            grad = ops.heap_sum(grad, state.group, skip_nonfinite=True)
            if self.dtype == torch.float16:  # The sum could overflow, but the mean cannot.
                grad, slope = grad / state.group, slope * state.group
        grad = super().pull(self.laid_out(grad), image, state)
        return torch.mul(grad, slope, out=torch.empty_like(state.source))


def unfused(layers: Iterable[FrozenLayer], dtype: torch.dtype) -> list[str]:
    """A sentence that names the layers which cuDNN has refused to fuse in `dtype`, if it has."""
    refused = [conv for conv in layers if isinstance(conv, FusedConv) and dtype in conv.refusals]
    names = ", ".join(conv.name for conv in refused[:3])
    names += f" and {len(refused) - 3} more" * (len(refused) > 3)
    return [f"cuDNN cannot fuse {names}: {refused[0].refusals[dtype]}"] if refused else []


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layer: FusedConv,
        ending: Ending,
        state: Pass,
        x: Tensor,
        residual: Tensor | None,
        images: Tensor | None,
    ) -> Any:
        """The stem reads `images`, and is differentiated by an `x` with a row for each group."""
        ctx.layer, ctx.ending, ctx.state, ctx.image = layer, ending, state, x.shape[2:]
        ctx.set_materialize_grads(False)
        x = layer.read(x if images is None else images)
        if residual is not None:
            residual = layer.laid_out(residual)
        y = layer.kernel.forward(x, residual, ending.relu)
        if ending.pooling is not None:
            y, winners = kernels.relu_max_pool(layer.laid_out(y), ending.pooling, ending.ceil_mode)
            ctx.save_for_backward(winners)
        elif ending.relu:
            # The output is its own mask, and the only thing kept: a packed copy would cost a pass.
            ctx.save_for_backward(y := layer.laid_out(y))
        return (y, y.detach()) if ending.forks else y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, ending = ctx.layer, ctx.ending
        given = [layer.laid_out(grad) for grad in grads if grad is not None]
        if not given:
            return (None,) * 6
        grad = given[0]
        if ending.pooling is not None:
            unpooled = layer.geometry.output(ctx.image)
            (winners,) = ctx.saved_tensors
            grad = kernels.relu_max_pool_backward(winners, grad, ending.pooling, unpooled)
        elif ending.relu:
            grad = kernels.relu_backward(*ctx.saved_tensors, *given)
        wants_x, wants_residual = ctx.needs_input_grad[3:5]
        pulled = layer.pull(grad, ctx.image, ctx.state) if wants_x else None
        return None, None, None, pulled, grad if wants_residual else None, None


def _step(op: str, operand: Tensor | float, like: Tensor) -> Step:
    # PyTorch lets a 0-d tensor on the CPU stand for a number on any device.
    if isinstance(operand, Tensor) and operand.device == like.device:
        return Step(op, operand.float().reshape(-1))
    return Step(op, number=float(operand))
