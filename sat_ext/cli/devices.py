"""The device that a command runs on, alone or as one process of `torchrun`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module

import torch
import torch.distributed as dist

from sat_ext.ops.library import warn_if_cuda_kernels_are_missing


@contextmanager
def on_device(name: str | None) -> Iterator[torch.device]:
    """Yield the device that `--device` names, inside the process group if there is to be one."""
    device = _choose(name)
    if device.type == "cuda":
        warn_if_cuda_kernels_are_missing()  # Now, rather than in the middle of a progress bar.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), _in_group(device):
        yield device


@contextmanager
def _in_group(device: torch.device) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    # DDP imports this, and its default arguments would then hold the group for ever. The group's
    # threads would outlive the interpreter, and now and then abort a finished process.
    import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    # Not after an error, when the other ranks may never come: torchrun ends them.
    dist.barrier()
    dist.destroy_process_group()


def _choose(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        count = torch.get_device_module(device).device_count()
    except RuntimeError:
        raise ValueError(f"--device {name}: not a device, such as cpu, cuda or cuda:1") from None
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if (device.index or 0) >= count:
        raise ValueError(f"--device {device}: torch sees {count} {device.type} devices")
    return device
