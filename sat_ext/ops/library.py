"""Loads the compiled libraries, says what they hold, and stands in for kernels that are missing."""

import ctypes
import importlib.util
import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from sat_ext.ops import cards
from sat_ext.ops.arguments import require_no_tangents, require_one_device


@dataclass(frozen=True)
class BuildInfo:
    """What was compiled. `cuda_missing` is None exactly when the CUDA kernels are loaded."""

    compiler: str
    torch_version: str  # Its headers were used; the libraries also load under other versions.
    cpu_isa: str  # What this processor runs: "avx512", "avx2" or "baseline".
    cuda_version: str | None = None
    cuda_architectures: str | None = None  # sm_80 is machine code, and compute_80 is PTX.
    cuda_missing: str | None = None


def _load(name: str) -> str:
    spec = importlib.util.find_spec(f"sat_ext.ops.{name}")
    if spec is None or spec.origin is None:
        raise ImportError(
            f"sat_ext in {Path(__file__).parents[1]} is not built: run `pip install -e .` in the "
            "checkout, or start Python outside it to use an installed copy"
        )
    torch.ops.load_library(spec.origin)
    return spec.origin


def _read_build(path: str) -> dict[str, str]:
    library = ctypes.CDLL(path)
    if not hasattr(library, "sat_ext_build_json"):
        raise ImportError(f"{path} is from an earlier sat_ext: run `pip install -e .` again")
    library.sat_ext_build_json.restype = library.sat_ext_cpu_isa.restype = ctypes.c_char_p
    return json.loads(library.sat_ext_build_json()) | {
        "cpu_isa": library.sat_ext_cpu_isa().decode()
    }


_built = _read_build(_load("_cpu"))
_registrations = torch.library.Library("sat_ext", "IMPL")

PORTABLE: dict[str, Callable[..., None]] = {}
"""By op name, the plain PyTorch that runs on devices without a kernel."""


def build_info() -> BuildInfo:
    return BuildInfo(**{**_built, "cuda_missing": _load_cuda()})  # type: ignore[arg-type]


@cache
def _load_cuda() -> str | None:
    """Loads the CUDA kernels, or returns why they cannot run here and what would help.

    It waits until they are wanted, since a process that has looked at the cards cannot fork.
    """
    if os.environ.get("SAT_EXT_CUDA") == "0":
        return "SAT_EXT_CUDA=0 is set. Unset it to use them"
    # This comes before loading, because an earlier build may have left its CUDA library behind.
    if reason := _built.get("cuda_missing"):
        return reason
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA. For an NVIDIA card, install one that has"
    reason = cards.mismatch(_built["cuda_version"], _built["cuda_architectures"].split())
    if reason is None:
        try:
            _load("_cuda")
            return None
        except (OSError, ImportError) as error:
            reason = f"they did not load ({error.__cause__ or error})"
    return f"{reason}. Install sat_ext again on this machine"


@cache
def warn_if_cuda_kernels_are_missing() -> None:
    """Warns once in a process."""
    if reason := _load_cuda():
        message = f"sat_ext runs slower, in plain PyTorch, for want of its CUDA kernels: {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def native(portable: Callable[..., None]) -> Callable[..., None]:
    """Returns the registered op of the decorated function's name, without its leading underscore.

    The function itself serves the devices that have no kernel. It must not wait for the device,
    since it may be captured in a CUDA graph.
    """
    name = portable.__name__.removeprefix("_")
    op = getattr(torch.ops.sat_ext, name).default
    PORTABLE[name] = portable

    def without_kernel(keys: DispatchKeySet, *arguments: Any) -> None:
        if keys.has(DispatchKey.CUDA):
            warn_if_cuda_kernels_are_missing()
            if op.has_kernel_for_dispatch_key(DispatchKey.CUDA):  # That call has just loaded it.
                return op.redispatch(keys, *arguments)
            # Given CUDA tensors, the CPU's kernel checks the arguments and computes nothing.
            op.redispatch(DispatchKeySet(DispatchKey.CPU), *arguments)
        return portable(*arguments)

    _registrations.impl(name, without_kernel, "CompositeExplicitAutograd", with_keyset=True)
    # The ops only write into their arguments, so tracing has nothing to compute. But one meta
    # tensor among real ones sends a call here too, which would leave the outputs unwritten.
    torch.library.register_fake(op, require_one_device, lib=_registrations)

    def call(*arguments: Any) -> None:
        if forward_ad._current_level >= 0:
            require_no_tangents(*arguments)
        op(*arguments)

    return call
