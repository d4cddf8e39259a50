"""How much of a batch a CPU takes at once.

Fresh memory is the cost: the system hands it over a page at a time. glibc's allocator keeps blocks
under 32 MB for reuse, and up to twice the largest such block of free memory; chunks stay near both.
"""

import torch
from torch import Tensor

_REUSED_BYTES = 31 << 20
# Of the model's own activations. A frozen model keeps about half as much.
_CHUNK_BYTES = 128 << 20
# Fewer images do not pay for reading all the weights, and for the calls.
_FEWEST_IMAGES = 8


def plan_chunks(x: Tensor, activations: list[int], dtype: torch.dtype) -> int:
    """The input elements of a chunk, given those of each activation of the batch `x`."""
    torch.empty(_REUSED_BYTES, dtype=torch.uint8)  # Never touched; freeing it raises the limits.
    sizes = [max(elements * dtype.itemsize / len(x), 1) for elements in activations] or [1]
    images = min(max(_CHUNK_BYTES / sum(sizes), _FEWEST_IMAGES), _REUSED_BYTES / max(sizes))
    return int(images * x[0].numel())
