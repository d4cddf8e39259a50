"""One convolution at fixed weights, forward and backward, through each device's best library."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Geometry:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Convolution:
    """Plain PyTorch, which every device has."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.weight, self.bias, self.geometry = weight, bias, geometry

    def forward(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        g = self.geometry
        y = F.conv2d(x, self.weight, self.bias, g.stride, g.padding, g.dilation, g.groups)
        if residual is not None:
            y += residual
        return y.relu_() if relu else y

    def backward(self, grad: Tensor, size: torch.Size) -> Tensor:
        """The gradient of an input whose height and width are `size`."""
        g = self.geometry
        return F.conv_transpose2d(
            grad, self.weight, None, g.stride, g.padding, self._unread(size), g.groups, g.dilation
        )

    def _unread(self, size: torch.Size) -> list[int]:
        """The trailing rows and columns that the stride never reaches."""
        g = self.geometry
        axes = zip(size, self.weight.shape[2:], g.stride, g.padding, g.dilation, strict=True)
        return [(n + 2 * pad - gap * (k - 1) - 1) % stride for n, k, stride, pad, gap in axes]


class _Cudnn(Convolution):
    def forward(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        if not relu:
            return super().forward(x, residual, relu)
        g = self.geometry
        rest = (self.bias, g.stride, g.padding, g.dilation, g.groups)
        if residual is None:
            return torch.cudnn_convolution_relu(x, self.weight, *rest)
        return torch.cudnn_convolution_add_relu(x, self.weight, residual, 1, *rest)


class _OneDnn(Convolution):
    """Weights are put in oneDNN's own layout once, where `conv2d` does it on every call."""

    _forward_weight: Tensor | None = None
    _backward_weight: Tensor | None = None

    def forward(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        g, library = self.geometry, torch.ops.mkldnn
        how = (g.padding, g.stride, g.dilation, g.groups)
        if self._forward_weight is None:
            self._forward_weight = library._reorder_convolution_weight(self.weight, *how, x.shape)
        rest = (self._forward_weight, self.bias, *how)
        if residual is None:
            return library._convolution_pointwise.default(
                x, *rest, "relu" if relu else "none", [], ""
            )
        return library._convolution_pointwise.binary(
            x, residual, *rest, "add", None, "relu" if relu else None, [], None
        )

    def backward(self, grad: Tensor, size: torch.Size) -> Tensor:
        g, library = self.geometry, torch.ops.mkldnn
        how = (g.padding, self._unread(size), g.stride, g.dilation, g.groups)
        if self._backward_weight is None:
            self._backward_weight = library._reorder_convolution_transpose_weight(
                self.weight, *how, grad.shape
            )
        return library._convolution_transpose_pointwise(
            grad, self._backward_weight, None, *how, "none", [], ""
        )


def convolution(weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Convolution:
    # PyTorch's own depthwise kernels are not reached through cuDNN's fused entry points.
    if weight.is_cuda and torch.backends.cudnn.is_acceptable(weight) and geometry.groups == 1:
        return _Cudnn(weight, bias, geometry)
    if weight.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        return _OneDnn(weight, bias, geometry)
    return Convolution(weight, bias, geometry)
