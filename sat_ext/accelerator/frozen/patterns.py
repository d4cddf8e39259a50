"""Recognising the nodes of a traced model that can be fused."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F

from sat_ext.ops.fold import Step
from sat_ext.ops.layers import MAX_WINDOW, Pooling

_RELUS = (F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_")
_POOL_SETTINGS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def calls(node: fx.Node, *targets: Any) -> bool:
    """Whether `node` calls one of these functions, or methods by name."""
    return node.op in ("call_function", "call_method") and node.target in targets


def module_of(node: Any) -> Any:
    """The module that `node` calls, or None."""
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
    """Whether `node` adds two different tensors, neither of which is broadcast."""
    operands = node.all_input_nodes
    return (
        calls(node, operator.add, torch.add, "add")
        and not node.kwargs
        and len(operands) == len(node.args) == 2
        and all(operand.meta["shape"] == node.meta["shape"] for operand in operands)
    )


def norm_of(node: fx.Node) -> list[Step] | None:
    """The steps of a BatchNorm that uses its running statistics, if that is what `node` is."""
    if type(module := module_of(node)) in (nn.BatchNorm2d, nn.SyncBatchNorm) and _is_batch(node):
        training, eps = module.training, module.eps
        tensors = [module.running_mean, module.running_var, module.weight, module.bias]
    elif calls(node, F.batch_norm) and _is_batch(node):
        _, *tensors, training, _, eps = _arguments(F.batch_norm, node)
        if any(t is not None and t.op != "get_attr" for t in tensors):
            return None
        tensors = [t and _attribute(t) for t in tensors]
    else:
        return None
    if training or tensors[0] is None:
        return None
    steps = map(Step, ("sub", "div_sqrt", "mul", "add"), tensors, (0, eps, 0, 0))
    return [step for step in steps if step.tensor is not None]


def pooling_of(node: fx.Node) -> tuple[Pooling, bool] | None:
    """The window and `ceil_mode` of `node`, if it is a max-pooling that our kernel can do."""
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
