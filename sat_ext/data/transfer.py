"""Moving data to a device: whether it fits there, and copies that do not make the host wait."""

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
