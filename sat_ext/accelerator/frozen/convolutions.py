"""One convolution at fixed weights, forward and backward, through each device's best library."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Geometry(NamedTuple):
    """A convolution's settings. Its methods take the `size` of an input: height and width."""

    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def output_size(self, size: Sequence[int]) -> list[int]:
        return [steps + 1 for steps, _ in self._windows(size)]

    def output_padding(self, size: Sequence[int]) -> list[int]:
        """The trailing rows and columns that the stride never reaches."""
        return [rest for _, rest in self._windows(size)]

    def _windows(self, size: Sequence[int]) -> list[tuple[int, int]]:
        axes = zip(size, self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
        return [divmod(n + 2 * pad - gap * (k - 1) - 1, stride) for n, k, stride, pad, gap in axes]


class Convolution:
    """`relu(conv(x) + residual)` in separate calls of plain PyTorch, which every device has."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.weight, self.bias, self.geometry = weight, bias, geometry

    def forward(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        g = self.geometry
        y = F.conv2d(x, self.weight, self.bias, g.stride, g.padding, g.dilation, g.groups)
        if residual is not None:
            y += residual
        return y.relu_() if relu else y

    def backward(self, grad: Tensor, size: Sequence[int]) -> Tensor:
        """The gradient of an input of this height and width."""
        g = self.geometry
        how = (g.stride, g.padding, g.output_padding(size), g.groups, g.dilation)
        return F.conv_transpose2d(grad, self.weight, None, *how)


Refusals = dict[torch.dtype, str]
"""The dtypes in which cuDNN cannot fuse one layer, each with cuDNN's message."""


class Cudnn(Convolution):
    """Bias, residual and ReLU in the convolution's own kernel, unless cuDNN has no such kernel.

    That depends on the card, the dtype and the size of the batch, so any call may find it out.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, geometry: Geometry, refusals: Refusals
    ) -> None:
        super().__init__(weight, bias, geometry)
        self.refusals = refusals

    def forward(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        if not relu or x.dtype in self.refusals:
            return super().forward(x, residual, relu)
        g = self.geometry
        rest = (self.bias, g.stride, g.padding, g.dilation, g.groups)
        try:
            if residual is None:
                return torch.cudnn_convolution_relu(x, self.weight, *rest)
            return torch.cudnn_convolution_add_relu(x, self.weight, residual, 1, *rest)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError as error:
            if "_ALLOC" in str(error):  # This is cuDNN's own way to run out of memory.
                raise torch.OutOfMemoryError(str(error)) from error
            message = str(error).partition("\n")[0]
        y = super().forward(x, residual, relu)
        self.refusals[x.dtype] = message  # Only now is it known that fusing was the trouble.
        return y


class OneDnn(Convolution):
    """One fused call on the CPU, with weights that are put in oneDNN's layouts only once."""

    _backward_weight: Tensor | None = None

    def forward(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        if self._backward_weight is None:
            self._pack(x.shape)
        g, fused = self.geometry, torch.ops.mkldnn._convolution_pointwise
        rest = (self.weight, self.bias, g.padding, g.stride, g.dilation, g.groups)
        if residual is None:
            return fused.default(x, *rest, "relu" if relu else "none", [], "")
        # A single pixel is contiguous in both layouts, and torch 2.11 cannot fuse such a residual.
        if residual.is_contiguous():
            y = self.forward(x, None, False).add_(residual)
            return y.relu_() if relu else y
        return fused.binary(x, residual, *rest, "add", None, "relu" if relu else None, [], None)

    def backward(self, grad: Tensor, size: Sequence[int]) -> Tensor:
        g = self._backward_geometry()
        if g is not self.geometry:
            down, across = self.geometry.stride
            spread = grad.new_zeros(len(grad), *g.output_size(size), grad.shape[1])
            spread[:, ::down, ::across] = grad.permute(0, 2, 3, 1)
            grad = spread.permute(0, 3, 1, 2)
        how = (g.padding, g.output_padding(size), g.stride, g.dilation, g.groups)
        return torch.ops.mkldnn._convolution_transpose_pointwise(
            grad, self._backward_weight, None, *how, "none", [], ""
        )

    def _backward_geometry(self) -> Geometry:
        # A strided depthwise pass is many times slower than one over a gradient spread with zeros.
        g = self.geometry
        depthwise = g.groups > 1 and self.weight.shape[1] == 1
        return g._replace(stride=(1, 1)) if depthwise and max(g.stride) > 1 else g

    def _pack(self, shape: Sequence[int]) -> None:
        library, size = torch.ops.mkldnn, shape[2:]
        g = self._backward_geometry()
        how = (g.padding, g.output_padding(size), g.stride, g.dilation, g.groups)
        self._backward_weight = library._reorder_convolution_transpose_weight(
            self.weight, *how, [shape[0], len(self.weight), *g.output_size(size)]
        )
        g = self.geometry
        self.weight = library._reorder_convolution_weight(
            self.weight, g.padding, g.stride, g.dilation, g.groups, shape
        )


def convolution(
    weight: Tensor, bias: Tensor | None, geometry: Geometry, refusals: Refusals
) -> Convolution:
    """The fastest kind of convolution for this weight's device and dtype."""
    cudnn, onednn = torch.backends.cudnn, torch.backends.mkldnn
    # `cudnn.is_acceptable` would refuse bfloat16. Grouped convolutions stay with `conv2d`, since
    # PyTorch's own depthwise kernels are not reached through cuDNN's fused entry points.
    if weight.is_cuda and cudnn.is_available() and cudnn.enabled and geometry.groups == 1:
        return Cudnn(weight, bias, geometry, refusals)
    if weight.is_cpu and onednn.is_available() and onednn.enabled:
        # On a processor without the instructions for a dtype, oneDNN refuses it.
        has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported
        if weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16()):
            return OneDnn(weight, bias, geometry)
    return Convolution(weight, bias, geometry)
