"""Recognising the few kinds of node that are fused."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F

from sat_ext.accelerator.frozen.layers import Norm
from sat_ext.ops.layers import MAX_WINDOW, Pooling

_RELUS = (F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_")
_POOL_SETTINGS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def calls(node: fx.Node, *targets: Any) -> bool:
    """Whether it calls one of these functions, or methods by name."""
    return node.op in ("call_function", "call_method") and node.target in targets


def module_of(node: Any) -> Any:
    """The module that it calls, if it does."""
    is_call = isinstance(node, fx.Node) and node.op == "call_module"
    return _attribute(node) if is_call else None


def is_conv(node: fx.Node) -> bool:
    conv = module_of(node)
    return (
        type(conv) is nn.Conv2d
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
        and _is_batch(node)
    )


def is_relu(node: fx.Node) -> bool:
    return type(module_of(node)) is nn.ReLU or calls(node, *_RELUS)


def is_residual(node: fx.Node) -> bool:
    """A sum of two different tensors, neither of which is broadcast."""
    operands = node.all_input_nodes
    return (
        calls(node, operator.add, torch.add, "add")
        and not node.kwargs
        and len(operands) == len(node.args) == 2
        and all(operand.meta["shape"] == node.meta["shape"] for operand in operands)
    )


def norm_of(node: fx.Node) -> Norm | None:
    """Of a BatchNorm that uses its running statistics."""
    module = module_of(node)
    if type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm) and _is_batch(node):
        if module.training or module.running_mean is None:
            return None
        return Norm(module.running_mean, module.running_var, module.weight, module.bias, module.eps)
    if not (calls(node, F.batch_norm) and _is_batch(node)):
        return None
    _, *tensors, training, _, eps = _arguments(F.batch_norm, node)
    if training or any(t is not None and t.op != "get_attr" for t in tensors):
        return None
    mean, variance, weight, bias = (t and _attribute(t) for t in tensors)
    return Norm(mean, variance, weight, bias, eps)


def pooling_of(node: fx.Node) -> tuple[Pooling, bool] | None:
    """Of a max-pooling that our kernel can do, with its `ceil_mode`."""
    if type(module := module_of(node)) is nn.MaxPool2d:
        settings = [getattr(module, name) for name in _POOL_SETTINGS]
    elif calls(node, F.max_pool2d) and len(node.all_input_nodes) == 1:
        settings = _arguments(F.max_pool2d_with_indices, node)[1:]
    else:
        return None
    size, stride, padding, dilation, ceil_mode, indices = settings
    pooling = Pooling(*map(_pair, (size, stride or size, padding)))
    plain = _pair(dilation) == (1, 1) and max(*pooling.size, *pooling.stride) <= MAX_WINDOW
    return (pooling, ceil_mode) if plain and not indices else None


def _is_batch(node: fx.Node) -> bool:
    return len(node.args) > 0 and len(node.meta["shape"]) == 4


def _attribute(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _arguments(function: Callable[..., Any], node: fx.Node) -> list[Any]:
    call = inspect.signature(function).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    return list(call.arguments.values())


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
