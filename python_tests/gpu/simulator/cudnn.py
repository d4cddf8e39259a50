"""Stand-ins for the operators that call cuDNN, or that have no CPU kernel.

Each has two halves, like any operator here. The CUDA half checks the arguments, allocates the
results and launches. The CPU half is the arithmetic, and operators.cpp widens half precision for
it. Where other operators make up a stand-in, the same function serves as both.
"""

import torch

aten = torch.ops.aten

refusals = []
"""Functions of (operator, input, weight) that say where cuDNN has no engine."""


def _layout(x, weight):
    """Channels-last wins if either operand has it, as with cuDNN."""
    for layout in map(torch._prims_common.suggest_memory_format, (x, weight)):
        if layout != torch.contiguous_format and x.dtype != torch.float64:
            return layout
    return torch.contiguous_format


def _launch(shape, like, layout):
    """A result that costs one launch. The value is never written, since only host code runs."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout).fill_(1)


def _check(operator, x, weight, *others):
    for other in (weight, *others):
        if other is not None and (other.dtype, other.device) != (x.dtype, x.device):
            raise RuntimeError(
                f"{operator} expected all tensors to have the same type and be on the same device, "
                f"but found {x.dtype} on {x.device} and {other.dtype} on {other.device}"
            )
    if any(refuses(operator, x, weight) for refuses in refusals):
        _no_engine()


def _no_engine():
    raise RuntimeError("GET was unable to find an engine to execute this computation")


def _plan(operator, x, weight, bias, residual, stride, padding, dilation, groups, extra=None):
    """The CUDA half of a convolution, which is transposed if it has `extra` output padding."""
    _check(operator, x, weight, bias, residual)
    if x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device) < (8, 0):
        _no_engine()
    spans = [gap * (size - 1) + 1 for gap, size in zip(dilation, weight.shape[2:], strict=True)]
    axes = list(zip(x.shape[2:], spans, stride, padding, strict=True))
    if extra is None:
        shape = [len(weight), *((n + 2 * pad - span) // step + 1 for n, span, step, pad in axes)]
    else:
        sizes = [(n - 1) * step - 2 * pad + span for n, span, step, pad in axes]
        shape = [weight.shape[1] * groups, *map(sum, zip(sizes, extra, strict=True))]
    layout = _layout(x, weight)
    # An operand in the other layout is copied first, which takes a launch and memory.
    x, weight = x.contiguous(memory_format=layout), weight.contiguous(memory_format=layout)
    return _launch([len(x), *shape], x, layout)


def _compute(_, x, weight, bias, residual, stride, padding, dilation, groups, extra=None):
    transposed, extra = extra is not None, extra or [0] * len(stride)
    y = torch.convolution(x, weight, bias, stride, padding, dilation, transposed, extra, groups)
    return y if residual is None else y.add_(residual)


def _convolve(operator, x, *rest):
    return (_plan if x.is_cuda else _compute)(operator, x, *rest)


def _fused(operator, x, *rest):
    y = _convolve(operator, x, *rest)
    return y if y.is_cuda else y.relu_()


def cudnn_convolution(x, weight, padding, stride, dilation, groups, *_):
    return _convolve("cudnn_convolution", x, weight, None, None, stride, padding, dilation, groups)


def cudnn_convolution_transpose(x, weight, padding, extra, stride, dilation, groups, *_):
    geometry = stride, padding, dilation, groups, extra
    return _convolve("cudnn_convolution_transpose", x, weight, None, None, *geometry)


def cudnn_convolution_relu(x, weight, bias, *geometry):
    return _fused("cudnn_convolution_relu", x, weight, bias, None, *geometry)


def cudnn_convolution_add_relu(x, weight, residual, alpha, bias, *geometry):
    if residual.is_cpu and alpha is not None:
        residual = residual * alpha
    return _fused("cudnn_convolution_add_relu", x, weight, bias, residual, *geometry)


def cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    reserve = x.new_empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(
        x, weight, bias, mean, variance, training, momentum, eps
    ), reserve


def cudnn_batch_norm_backward(x, grad, weight, mean, variance, saved_mean, saved_scale, eps, _):
    statistics = mean, variance, saved_mean, saved_scale
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def cudnn_grid_sampler(x, grid):
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


def cudnn_grid_sampler_backward(x, grid, grad):
    return aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])


def convolution_backward(grad, x, weight, bias_sizes, *rest):
    """Only the CUDA half: torch has the CPU's."""
    _check("convolution_backward", x, weight, grad)
    layout, (*_, wanted) = _layout(x, weight), rest
    grad = grad.contiguous(memory_format=layout)
    return (
        _launch(x.shape, x, layout) if wanted[0] else None,
        _launch(weight.shape, x, layout) if wanted[1] else None,
        _launch(grad.shape[1:2], x, torch.contiguous_format) if wanted[2] else None,
    )


def _depthwise(x, weight, size, bias, stride, padding, dilation):
    """Only the CPU half: the CUDA one is torch's own kernel."""
    return _compute(None, x, weight, bias, None, stride, padding, dilation, x.shape[1])


def _unobserved(function):
    """Like a kernel in C++, a stand-in is hidden from modes such as `torch.set_default_device`."""

    def kernel(*arguments):
        with torch._C.DisableTorchFunction():
            return function(*arguments)

    return kernel


def register(library):
    both = {name: function for name, function in globals().items() if name.startswith("cudnn_")}
    halves = {
        "CUDA": both | {"convolution_backward": convolution_backward},
        "CPU": both | {"_conv_depthwise2d": _depthwise, "conv_depthwise3d": _depthwise},
    }
    for key, functions in halves.items():
        for name, function in functions.items():
            library.impl(name, _unobserved(function), key)
