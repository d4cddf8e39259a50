"""Compiles the simulator, and the package's CUDA sources for the host.

Each product is cached under a digest of all that goes into it, so only what changed is compiled
again, and checkouts share their work.
"""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from filelock import FileLock

NATIVE = Path(__file__).resolve().with_name("native")
ROOT = NATIVE.parents[3]
CSRC = ROOT / "csrc"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sat_ext-simulator")
# NATIVE comes first, so that its cuda/launch.h takes the place of the one that needs nvcc.
INCLUDES = [NATIVE, CSRC]


def libraries():
    """The paths of the stand-in for CUDA, of the operators' wrappers and of our own kernels."""
    torch = [f"-L{_package('torch') / 'lib'}", "-ltorch_cpu", "-ltorch_cuda", "-lc10", "-lc10_cuda"]
    ours = ["core/*.cpp", "cuda/*.cu", "bindings/cuda.cpp"]
    plans = [
        # Under the driver's name, it also answers those who open the driver themselves.
        (NATIVE.glob("runtime/*.cpp"), ["-O1"], ["-Wl,-soname,libcuda.so.1"]),
        ([NATIVE / "operators.cpp"], ["-O1"], torch),
        (
            [source for pattern in ours for source in CSRC.glob(pattern)],
            ["-O1", "-DUSE_CUDA", *(CSRC / "flags.txt").read_text().split()],
            torch,
        ),
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            ([pool.submit(_compile, source, flags) for source in sorted(sources)], linking)
            for sources, flags, linking in plans
        ]
        return [
            _make(".so", ["-shared", *(str(job.result()) for job in objects), *linking])
            for objects, linking in jobs
        ]


def _package(name):
    spec = importlib.util.find_spec(name)
    return spec and Path(spec.submodule_search_locations[0])


@cache
def _system_headers():
    """Torch's headers and CUDA's. Those of CUDA come with torch, so no toolkit is needed."""
    torch = _package("torch")
    if not re.search(r"^cuda\b.*'13\.", (torch / "version.py").read_text(), re.MULTILINE):
        sys.exit(f"The simulated GPU needs a torch built for CUDA 13, which {torch} is not.")
    folders = [
        torch / "include",
        torch.parent / "nvidia/cu13/include",
        # Only this copy has the folder crt/, which the runtime's headers include.
        torch.parent / "triton/backends/nvidia/include",
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"),
    ]
    return [f"-isystem{folder}" for folder in folders]


def _with_headers(source, found):
    """Adds a file to `found`, with those of this project that it includes."""
    found[source] = text = source.read_text()
    for name in re.findall(r'#include "(.+)"', text):
        places = (folder / name for folder in [source.parent, *INCLUDES])
        header = next((place for place in places if place.exists()), None)
        if header and header not in found:
            _with_headers(header, found)
    return found


def _compile(source, flags):
    includes = [f"-I{folder.relative_to(ROOT)}" for folder in INCLUDES] + _system_headers()
    arguments = ["-std=c++20", "-fPIC", *flags, *includes, "-xc++", "-c"]
    contents = [(_package("torch") / "version.py").read_text(), *_with_headers(source, {}).values()]
    return _make(".o", [*arguments, str(source.relative_to(ROOT))], contents)


def _make(suffix, arguments, contents=()):
    """Runs the compiler, unless the cache has its product for these arguments and contents."""
    command = [os.environ.get("CXX", "c++"), *arguments]
    product = CACHE / (hashlib.sha256(repr((command, contents)).encode()).hexdigest()[:24] + suffix)
    if product.exists():
        return product
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(product.with_suffix(".lock")):
        if not product.exists():
            if suffix == ".o":
                sys.stderr.write(f"Compiling {arguments[-1]} for the simulated GPU\n")
            unfinished = product.with_suffix(".part")
            if subprocess.run([*command, "-o", unfinished], cwd=ROOT).returncode:
                sys.exit("The simulated GPU did not build.")
            unfinished.replace(product)
    return product
