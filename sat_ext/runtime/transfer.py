"""Moving data between the host and a GPU: whether it fits, and how to wait the least."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor


def fits_on(device: torch.device, nbytes: int) -> bool:
    """Whether data may stay on `device`. Three quarters of a GPU's free memory are the model's."""
    if device.type != "cuda":
        return device.type == "cpu"
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return nbytes <= (torch.cuda.mem_get_info(device)[0] + cached) // 4


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. Only a copy from pinned memory leaves the host free to go on."""
    if tensor.is_cpu and device.type == "cuda":
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)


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
    return upload(torch.as_tensor(values, dtype=like.dtype, device="cpu"), like.device)
