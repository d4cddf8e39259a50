"""Makes `device="cuda"` work in a torch that has just been imported."""

import ctypes
import os
import warnings
from pathlib import Path

import torch

from simulator import cards, composites, cudnn
from simulator.libraries import KERNELS, dry, operators, runtime

_aten = torch.library.Library("aten", "IMPL")


def install():
    # Torch would ask the driver's management library, and only failing that the runtime.
    torch.cuda._device_count_nvml = lambda: -1
    # None of torch's kernels run, so it may as well have been built for every card.
    torch.cuda.get_arch_list = lambda: [f"sm_{card.capability}" for card in cards.CARDS.values()]
    torch.cuda._sleep = lambda cycles: None
    # The fused attention kernels have no CPU twins with the same outputs.
    for name in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)

    with warnings.catch_warnings(action="ignore"):  # Torch warns that kernels are replaced.
        cudnn.register(_aten)
        operators.simulator_wrap_aten()
        composites.register(_aten)  # Last, since these need no wrapper.
    _substitute_our_kernels()
    dry.value = os.environ.get("SIMULATED_DRY") == "1"

    # The cards appear last. A process that has the runtime without the rest, and so would compute
    # nothing, finds no GPU.
    for card in _visible(cards.parse(os.environ["SIMULATED_CARDS"])):
        name, size = f"Simulated {card.name}".encode(), ctypes.c_int64(int(card.gib * 2**30))
        runtime.simulator_add_card(name, card.capability, card.multiprocessors, size)


def _visible(present):
    """As in CUDA, the list of visible cards ends at its first entry that names none."""
    by_index = {str(index): card for index, card in enumerate(present)}
    for index in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(by_index)).split(","):
        if index not in by_index:
            return
        yield by_index[index]


def _substitute_our_kernels():
    """When the package loads its CUDA library, it gets the host build of the same sources."""
    load = torch.ops.load_library

    def load_library(path):
        if not Path(path).match("sat_ext/ops/_cuda.*"):
            return load(path)
        with warnings.catch_warnings(action="ignore"):
            load(KERNELS)
            operators.simulator_wrap_ours()

    torch.ops.load_library = load_library
