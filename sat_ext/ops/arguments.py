"""What the wrappers do to their arguments before and after a native call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.utils._pytree import tree_leaves

Value = float | Tensor
"""A number, a 0-d tensor, or a tensor of full rank that broadcasts."""

Bounds = tuple[Value, Value]

VOID_LABEL = 255


def split(value: Value) -> tuple[Tensor | None, float]:
    """A value as the pair of arguments that the schemas take."""
    return (value, 0.0) if isinstance(value, Tensor) else (None, value)


def join(*pairs: Any) -> list[Value]:
    """The values that `split` made these arguments from."""
    return [pairs[i + 1] if pairs[i] is None else pairs[i] for i in range(0, len(pairs), 2)]


def wide_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype in which arithmetic on these tensors is done."""
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def ignored_label(ignore_index: int | None, classes: int) -> int:
    """By default the void label of masks, unless that is a class, as it is in ImageNet."""
    if ignore_index is not None:
        return ignore_index
    return VOID_LABEL if classes <= VOID_LABEL else -100


def require_constant(name: str, value: Value | None) -> None:
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but the op has no gradient for it: detach it")


def require_one_device(*arguments: Any) -> None:
    devices = {str(item.device) for item in tree_leaves(arguments) if isinstance(item, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"an op's tensors must be on one device, not on {sorted(devices)}")


def require_no_tangents(*arguments: Any) -> None:
    for item in tree_leaves(arguments):
        if isinstance(item, Tensor) and unpack_dual(item).tangent is not None:
            raise NotImplementedError(
                "sat_ext's native ops have no forward-mode derivative: use sat_ext.ops.reference"
            )


def write(
    op: Callable[..., None], outputs: dict[str, Any], *inputs: Any, values: Sequence[Value] = ()
) -> None:
    """Calls an op on the caller's own tensors. `outputs` names them, and `values` come last."""
    written = []
    for name, tensor in outputs.items():
        if tensor is not None:
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name} requires grad and is written in place: detach it, or use no_grad()"
                )
            written.append(tensor)
    for value in values:
        inputs += split(value)
    op(*outputs.values(), *inputs)
    # A native op does not tell autograd that a tensor which it may have saved has changed.
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(written)
