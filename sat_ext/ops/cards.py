"""Whether compiled CUDA code can run on this machine's cards.

It goes by CUDA's compatibility rules, since trying a launch would take memory on every card.
"""

import ctypes
from collections.abc import Sequence

import torch


def mismatch(cuda_version: str, targets: Sequence[str]) -> str | None:
    """Says why code from that CUDA for those targets (sm_80, compute_80) cannot run here."""
    if not torch.cuda.is_available():
        return None
    built, driver = tuple(map(int, cuda_version.split("."))), driver_version()
    too_new = f"they were built with CUDA {cuda_version}, but the driver stops at "
    too_new += "{}.{}".format(*driver)
    if driver[0] < built[0]:
        return too_new
    for card in capabilities():
        machine_code = any(f"sm_{older}" in targets for older in range(card // 10 * 10, card + 1))
        if machine_code:
            continue
        if not any(f"compute_{older}" in targets for older in range(card + 1)):
            return f"they were built for {' '.join(targets)}, but a card is sm_{card}"
        if driver < built:  # The driver has to compile the PTX, and knows no newer kind.
            return too_new
    return None


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int(0)
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def capabilities() -> list[int]:
    """8.6 is written 86. A card too old for torch, such as one for the display, is left out."""
    supported = (int(code.split("_")[1].rstrip("af")) for code in torch.cuda.get_arch_list())
    oldest = min(supported, default=0)
    found = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [card for major, minor in found if (card := 10 * major + minor) >= oldest]
