"""How much of a batch goes through a model at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sat_ext.accelerator.capture import drop_graphs, is_capturing, ran_out, unreserved_bytes

# On a CPU fresh memory is the cost: the system hands it over a page at a time. glibc's allocator
# keeps blocks under 32 MB for reuse, and up to twice the largest such block of free memory.
_REUSED_BYTES = 31 << 20
# Of the model's own activations. A frozen model keeps about half as much.
_CPU_PASS_BYTES = 128 << 20
# Fewer images do not pay for reading all the weights, and for the calls.
_FEWEST_IMAGES = 8
# A pass may run beside an idle graph of the same size, and libraries need workspace.
_SHARE_OF_CARD = 0.25
UNMEASURED_CPU_ELEMENTS = 1 << 22
"""The input elements of a pass whose activations are unknown. A CPU cannot try more and recover."""


def pass_elements(x: Tensor, activations: list[int], dtype: torch.dtype) -> int:
    """The input elements of a pass, given those of each activation of the batch `x`."""
    sizes = [max(elements * dtype.itemsize / len(x), 1) for elements in activations] or [1]
    if x.is_cuda:
        cached = torch.cuda.memory_reserved(x.device) - torch.cuda.memory_allocated(x.device)
        free = unreserved_bytes(x.device) + cached
        # The backward pass of the largest layer holds two gradients of that size.
        images = _SHARE_OF_CARD * free / (sum(sizes) + 2 * max(sizes))
    else:
        # It is never touched, and freeing it raises the allocator's limits.
        torch.empty(_REUSED_BYTES, dtype=torch.uint8, device="cpu")
        images = min(max(_CPU_PASS_BYTES / sum(sizes), _FEWEST_IMAGES), _REUSED_BYTES / max(sizes))
    return int(images * x[0].numel())


def after_running_out(error: RuntimeError, x: Tensor, images: int) -> int:
    """The images a pass to try next, once passes of `images` did not fit, or else raise."""
    # A capture is given up, and the eager run that follows finds the way.
    if not ran_out(error) or is_capturing(x):
        raise error
    if drop_graphs():
        return images
    if images == 1:
        raise error
    return (images + 1) // 2


def in_passes(function: Callable[..., Any], x: Tensor, *per_image: Tensor) -> Any:
    """`function(x, *per_image)`, in as many passes as the device's memory needs.

    `function` returns any nest of tensors with one row an image, and may be called again.
    """
    results: list[Any] = []
    done, size = 0, max(len(x), 1)
    while not results or done < len(x):
        try:
            results.append(function(*(tensor[done : done + size] for tensor in (x, *per_image))))
            done += size
        except RuntimeError as error:
            size = after_running_out(error, x, min(size, len(x) - done))
    return joined(results)


def joined(outputs: list[Any]) -> Any:
    """The outputs of several passes as that of one. What is no tensor is taken from the first."""

    def join(*parts: Any) -> Any:
        return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[0].ndim else parts[0]

    return outputs[0] if len(outputs) == 1 else tree_map(join, *outputs)
