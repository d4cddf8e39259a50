"""The device's name, as results state it."""

import platform
import re
from pathlib import Path

import torch

from sat_ext import ops


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    name = names[0] if names else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, {ops.build_info().cpu_isa}"
