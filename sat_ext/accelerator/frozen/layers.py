"""The fused layers of a frozen model. Their backward passes give input gradients only."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.accelerator.frozen.convolutions import Convolution, Geometry, Refusals, convolution
from sat_ext.accelerator.frozen.weights import Refolded
from sat_ext.ops import layers as kernels
from sat_ext.ops.fold import Fold, Step


@dataclass
class Pass:
    """What the layers share during one forward and backward pass over so many `images`."""

    images: int
    source: Tensor
    """The tensor that is differentiated: one row for each `group` images."""
    group: int = 1
    live: Tensor | None = None
    """The images whose gradient is not zero, if they are few enough to be worth picking out."""


@dataclass
class Epilogue:
    """What follows a convolution within its layer: a ReLU, and max-pooling after that."""

    relu: bool = False
    pooling: kernels.Pooling | None = None
    ceil_mode: bool = False
    forks: bool = False
    """Return the output twice, so that its two gradients are added in the ReLU's own pass."""


class FrozenLayer(Refolded, nn.Module):
    """A layer that takes the `Pass` as its first argument, and runs only after `refold`."""

    def cast(self, x: Tensor) -> Tensor:
        """The batch in the dtype and layout that the kernels take."""
        return x.to(self.dtype).contiguous(memory_format=torch.channels_last)


class NormRelu(FrozenLayer):
    """A BatchNorm and ReLU that follow no convolution, as in pre-activation networks."""

    def __init__(self, norm: list[Step]) -> None:
        super().__init__()
        assert norm[0].tensor is not None
        self.ones, self.steps = torch.ones_like(norm[0].tensor), norm

    def folds(self) -> list[Fold]:
        return [Fold(self.ones, torch.float32, self.steps)]

    def hold(self, *tensors: Any) -> None:
        self.scale, self.shift = tensors

    def forward(self, state: Pass, x: Tensor) -> Tensor:
        return _NormRelu.apply(self, x)


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: NormRelu, x: Tensor) -> Tensor:
        y = kernels.scale_relu(layer.cast(x), layer.scale, layer.shift)
        ctx.layer = layer
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        (y,), layer = ctx.saved_tensors, ctx.layer
        return None, kernels.relu_backward(y, layer.cast(grad), scale=layer.scale)


class FusedConv(FrozenLayer):
    """`pool(relu(norm(conv(x)) + residual))`, where all but the convolution is optional."""

    kernel: Convolution

    def __init__(self, conv: nn.Conv2d, name: str) -> None:
        super().__init__()
        self.name, self.weight = name, conv.weight.detach()
        assert not isinstance(conv.padding, str)
        size = conv.weight.shape[2:]
        self.geometry = Geometry(size, conv.stride, conv.padding, conv.dilation, conv.groups)
        self.steps = [] if conv.bias is None else [Step("add", conv.bias)]
        """The bias, and then the steps of a BatchNorm."""
        self.shortcut_steps: list[Step] = []
        """The steps of the residual's convolution, whose bias is added here to save it a pass."""
        self.is_shortcut = False
        self.epilogue = Epilogue()
        self.refusals: Refusals = {}

    def folds(self) -> list[Fold]:
        return [Fold(self.weight, self.dtype, self.steps, self.shortcut_steps, torch.channels_last)]

    def hold(self, *tensors: Any) -> None:
        weight, bias = tensors[0], None if self.is_shortcut else tensors[1]
        self.kernel = convolution(weight, bias, self.geometry, self.refusals)

    def release(self) -> None:
        vars(self).pop("kernel", None)

    def forward(self, state: Pass, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None or residual.shape == self._output_shape(x):
            return Convolve.apply(self, self.epilogue, state, x, residual, None)
        # The sum broadcasts at this image size, as it did not at the one that was traced.
        y = Convolve.apply(self, Epilogue(), state, x, None, None) + residual
        y = y.relu() if self.epilogue.relu else y
        return (y, y) if self.epilogue.forks else y

    def _output_shape(self, x: Tensor) -> tuple[int, ...]:
        return len(x), len(self.weight), *self.geometry.output_size(x.shape[2:])

    def input_gradient(self, grad: Tensor, size: Sequence[int], state: Pass) -> Tensor:
        """The convolution's backward pass, for an input whose height and width were `size`."""
        if state.live is None or len(grad) != state.images:  # Rows may be patches, not images.
            return self.kernel.backward(grad, size)
        # As NHWC, an image is one run of memory, which the indexing kernels copy whole.
        some = grad.permute(0, 2, 3, 1).index_select(0, state.live).permute(0, 3, 1, 2)
        some = self.kernel.backward(some, size).permute(0, 2, 3, 1)
        whole = some.new_zeros((len(grad), *some.shape[1:]))
        return whole.index_copy_(0, state.live, some).permute(0, 3, 1, 2)


class Convolve(torch.autograd.Function):
    """A `FusedConv` under autograd. Only a stem gives `images`, to be convolved instead of `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: FusedConv,
        epilogue: Epilogue,
        state: Pass,
        x: Tensor,
        residual: Tensor | None,
        images: Tensor | None,
    ) -> Any:
        ctx.layer, ctx.epilogue, ctx.state, ctx.size = layer, epilogue, state, x.shape[2:]
        ctx.set_materialize_grads(False)
        residual = None if residual is None else layer.cast(residual)
        x = layer.cast(x) if images is None else images
        y = layer.kernel.forward(x, residual, epilogue.relu)
        if epilogue.pooling is not None:
            y, winners = kernels.relu_max_pool(layer.cast(y), epilogue.pooling, epilogue.ceil_mode)
            ctx.save_for_backward(winners)
        elif epilogue.relu:
            # The output is its own mask, and the only thing kept: a packed copy would cost a pass.
            ctx.save_for_backward(y := layer.cast(y))
        return (y, y.detach()) if epilogue.forks else y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, epilogue = ctx.layer, ctx.epilogue
        given = [layer.cast(grad) for grad in grads if grad is not None]
        if not given:
            return (None,) * 6
        grad = given[0]
        if epilogue.pooling is not None:
            (winners,), unpooled = ctx.saved_tensors, layer.geometry.output_size(ctx.size)
            grad = kernels.relu_max_pool_backward(winners, grad, epilogue.pooling, unpooled)
        elif epilogue.relu:
            grad = kernels.relu_backward(*ctx.saved_tensors, *given)
        needs_x, needs_residual = ctx.needs_input_grad[3:5]
        x_grad = layer.input_gradient(grad, ctx.size, ctx.state) if needs_x else None
        return None, None, None, x_grad, grad if needs_residual else None, None


def unfused(layers: Iterable[FrozenLayer], dtype: torch.dtype) -> list[str]:
    """A sentence that names the layers which cuDNN has refused to fuse in `dtype`, if it has."""
    refused = [conv for conv in layers if isinstance(conv, FusedConv) and dtype in conv.refusals]
    names = ", ".join(conv.name for conv in refused[:3])
    names += f" and {len(refused) - 3} more" * (len(refused) > 3)
    return [f"cuDNN cannot fuse {names}: {refused[0].refusals[dtype]}"] if refused else []
