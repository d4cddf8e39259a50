"""Moving a few numbers between the host and a GPU with as little waiting as can be."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor


def to_lists(*tensors: Tensor | None) -> list[list[float]]:
    """The values of each tensor, for one wait. None gives an empty list."""
    present = [tensor.flatten() for tensor in tensors if tensor is not None]
    if len(present) > 1 and not present[0].is_cpu:
        wide = torch.float32 if present[0].is_mps else torch.float64
        present = [torch.cat([tensor.to(wide) for tensor in present])]
    values = (value for tensor in present for value in tensor.tolist())
    return [[] if tensor is None else list(islice(values, tensor.numel())) for tensor in tensors]


def to_tensor(values: Any, like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, which would wait for a GPU to finish its work."""
    tensor = torch.as_tensor(values, dtype=like.dtype, device="cpu")
    return (tensor.pin_memory() if like.is_cuda else tensor).to(
        like.device, non_blocking=like.is_cuda
    )
