"""Loads the compiled libraries, and says what they hold."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch


@dataclass(frozen=True)
class BuildInfo:
    """What was compiled. `cuda_missing` is None exactly when the CUDA kernels are loaded."""

    compiler: str
    torch_version: str  # at build time
    cpu_isa: str  # in use on this processor: "avx512", "avx2" or "baseline"
    cuda_version: str | None
    cuda_architectures: str | None
    cuda_missing: str | None


def _load(name: str) -> None:
    spec = importlib.util.find_spec(f"sat_ext.ops.{name}")
    if spec is None:
        raise ImportError(
            f"sat_ext in {Path(__file__).parents[1]} is not built: run `pip install -e .` in the "
            "checkout, or start Python outside it to use an installed copy"
        )
    torch.ops.load_library(spec.origin)


def _built() -> Any:
    return importlib.import_module("sat_ext.ops._build_info")


def _load_cuda() -> str | None:
    """Loads the CUDA kernels, or returns why that cannot be done."""
    # Asked first: an earlier build may have left its CUDA library in the folder.
    if _built().cuda_missing:
        return _built().cuda_missing
    if torch.version.cuda is None:
        return f"they were built, but the installed torch {torch.__version__} has no CUDA"
    try:
        _load("_cuda")
    except OSError as error:
        return f"they were built, but did not load: {error.__cause__ or error}"
    return None


_load("_cpu")
_cuda_missing = _load_cuda()
_registrations = torch.library.Library("sat_ext", "IMPL")

PORTABLE: dict[str, Callable[..., None]] = {}
"""By op name, what runs on devices for which no kernel is written."""


def build_info() -> BuildInfo:
    built = _built()
    return BuildInfo(
        compiler=built.compiler,
        torch_version=built.torch_version,
        cpu_isa=built.cpu_isa,
        cuda_version=built.cuda_version or None,
        cuda_architectures=built.cuda_architectures or None,
        cuda_missing=_cuda_missing,
    )


def _refuse_cuda(*_: object) -> NoReturn:
    raise RuntimeError(f"sat_ext has no CUDA kernels: {_cuda_missing}")


def native(portable: Callable[..., None]) -> Callable[..., None]:
    """Returns the registered op of the decorated function's name, without its leading underscore.

    The function itself serves the devices for which no kernel is written. It never stands in for
    kernels that were not built.
    """
    name = portable.__name__.removeprefix("_")
    PORTABLE[name] = portable
    for key in ("MPS", "XPU"):
        _registrations.impl(name, portable, key)
    if _cuda_missing:
        _registrations.impl(name, _refuse_cuda, "CUDA")
    # The ops only write into their arguments, so tracing has nothing to compute.
    torch.library.register_fake(f"sat_ext::{name}", lambda *_: None, lib=_registrations)
    return getattr(torch.ops.sat_ext, name).default
