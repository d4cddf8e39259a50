"""Input gradients through a float16 network that neither flush to zero nor overflow.

The objective runs in float32. What it sends back is brought to one size for each group of images
whose gradients are summed, and the input gradient is scaled back in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map

_SATURATING = ("SoftmaxBackward", "SigmoidBackward", "TanhBackward", "ExpBackward")
_LAYERS = ("AddmmBackward", "MmBackward", "BmmBackward", "ConvolutionBackward")


def widened(output: Any) -> Any:
    return tree_map(lambda leaf: leaf.float() if _is_float(leaf) else leaf, output)


def scaled_gradient(
    objective: Callable[[Any], tuple[Tensor, Tensor]],
    output: Any,
    source: Tensor,
    group: int,
    scale: Tensor,
) -> Tensor:
    """The gradient by `source`, whose rows each stand for `group` rows of the `output`."""
    narrow: list[Tensor] = []
    wide: list[Tensor] = []

    def cut(leaf: Any) -> Any:
        if not (_is_float(leaf) and leaf.requires_grad and leaf.ndim):
            return widened(leaf)
        narrow.append(leaf)
        wide.append(leaf.detach().float().requires_grad_())
        return wide[-1]

    value, direction = objective(tree_map(cut, output))
    if not value.requires_grad:
        return torch.zeros_like(source)
    grads = torch.autograd.grad(value, wide, direction, materialize_grads=True)
    # An image whose gradient is not finite must not spoil the others of its group.
    peaks = torch.stack([grad.reshape(len(grad), -1).abs().amax(1) for grad in grads]).amax(0)
    peaks = F.pad(peaks.nan_to_num(0, 0), (0, -len(peaks) % group))
    peaks = peaks.view(-1, group).amax(1).clamp_min(torch.finfo(torch.float32).tiny)
    each = peaks[:, None].expand(-1, group).flatten()[: len(grads[0])]
    grads = tuple(grad / _as_rows(each, grad) * scale for grad in grads)
    (grad,) = torch.autograd.grad(narrow, source, grads, materialize_grads=True)
    return grad / scale * _as_rows(peaks, grad)


def saturates(output: Any) -> bool:
    """Whether a function such as softmax follows the last layer with weights.

    It shrinks the gradient of a confident image inside the network, where no scale can undo it.
    """
    nodes = [leaf.grad_fn for leaf in tree_leaves(output) if _is_float(leaf)]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or node.name().startswith(_LAYERS):
            continue
        if node.name().startswith(_SATURATING):
            return True
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
    return False


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _as_rows(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
