"""Chooses an nvcc, and the code that it is to make.

The CUDA library has its own static runtime and uses only torch's stable ABI. So nvcc must suit the
driver and the cards, and torch's CUDA version matters only as a hint when there is no driver.
"""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from build_support.compiler import CXX, Version, output_of, parse_version
from build_support.libtorch import Torch

OLDEST_CARD = 70  # The kernels' __grid_constant__ needs it.
# PyPI's packages for CUDA 12 hold ptxas but no nvcc, and CUDA 13 starts at sm_75.
PYPI_MAJOR, PYPI_OLDEST_CARD = 13, 75


class NoCuda(Exception):
    """Says why the CUDA kernels cannot be built, and what would help."""


@dataclass(frozen=True)
class Machine:
    """What the kernels are for. Compute capability 8.6 is written 86."""

    driver: Version | None = None  # The newest CUDA that the driver supports.
    cards: tuple[int, ...] = ()
    ptx: tuple[int, ...] = ()  # These cards' code is also kept as PTX, which later cards can run.


@dataclass(frozen=True)
class Nvcc:
    path: Path
    home: Path
    version: Version
    architectures: tuple[int, ...]

    def library_folders(self) -> list[Path]:
        """NVIDIA's installer says lib64 where PyPI and conda say lib."""
        return [self.home / "lib64", self.home / "lib"]

    def targets(self, machine: Machine) -> list[str]:
        """Machine code (sm_80) for the cards that it knows, and PTX (compute_80) for newer ones."""
        if not machine.cards:
            return [f"compute_{min(self.architectures)}"]
        targets = []
        for card in sorted(machine.cards):
            if older := [known for known in self.architectures if known <= card]:
                same_family = max(older) // 10 == card // 10
                targets += [f"sm_{max(older)}"] * same_family
                targets += [f"compute_{max(older)}"] * (card in machine.ptx or not same_family)
        return list(dict.fromkeys(targets))

    def suits(self, machine: Machine, newest: Version) -> bool:
        """Whether no other nvcc could do better."""
        if not machine.cards:  # A driver compiles PTX only from its own CUDA or an older one.
            return self.version <= newest
        return all(card in self.architectures for card in machine.cards if card >= OLDEST_CARD)


def command(nvcc: Path) -> list[str]:
    chosen = "CXX" in os.environ and len(CXX) == 1 and "NVCC_CCBIN" not in os.environ
    return [str(nvcc), "-std=c++20", *(["-ccbin", *CXX] if chosen else [])]


def requirements(torch: Torch | None) -> list[str]:
    """nvcc from PyPI, if it would serve better than the machine's own."""
    if _unwanted(torch) or platform.machine() not in ("x86_64", "aarch64"):
        return []
    machine = this_machine()
    if machine.driver and machine.driver[0] < PYPI_MAJOR:
        return []
    if machine.cards and max(machine.cards) < PYPI_OLDEST_CARD:
        return []
    newest = max(_newest(machine, torch), (PYPI_MAJOR, 0))
    if any(nvcc.suits(machine, newest) for nvcc in _usable(machine, [])):
        return []
    # Without a torch at hand, torch is a build requirement too, and its releases pin CUDA 13.0.
    major, minor = newest if torch else (PYPI_MAJOR, 0)
    limit = f"{major}.{minor + 1}" if major == PYPI_MAJOR else PYPI_MAJOR + 1
    return [f"cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]>={PYPI_MAJOR},<{limit}"]


def choose(torch: Torch) -> tuple[Nvcc, list[str]]:
    """Returns the nvcc to use and its targets, or raises NoCuda."""
    if reason := _unwanted(torch):
        raise NoCuda(reason)
    machine, refusals, usable = this_machine(), list[str](), []
    if machine.cards and max(machine.cards) < OLDEST_CARD:
        raise NoCuda("they need a card of compute capability 7.0 or more")
    for nvcc in _usable(machine, refusals):
        if nvcc.suits(machine, _newest(machine, torch)):
            return nvcc, nvcc.targets(machine)
        usable.append(nvcc)
    if usable:
        best = min(usable, key=lambda nvcc: nvcc.version)
        return best, best.targets(machine)
    old_driver = machine.driver and machine.driver[0] < PYPI_MAJOR
    if old_driver or max(machine.cards, default=PYPI_OLDEST_CARD) < PYPI_OLDEST_CARD:
        remedy = "CUDA 12's nvcc, which PyPI lacks (conda install -c conda-forge cuda-nvcc-impl=12)"
    else:
        remedy = "nvcc (pip install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*')"
    problem = "; ".join(refusals) or "the build found no nvcc"
    raise NoCuda(f"{problem}. Install {remedy}, then install sat_ext again")


def this_machine() -> Machine:
    driver, cards = _ask_driver()
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not asked:
        return Machine(driver, cards, ptx=cards)
    wanted, ptx = [], []
    for entry in asked:
        if not (parts := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
            sys.exit(f"sat_ext: TORCH_CUDA_ARCH_LIST holds {entry}; write it like 7.5;8.0+PTX")
        wanted.append(int(parts[1] + parts[2]))
        ptx += wanted[-1:] * bool(parts[3])
    return Machine(driver, tuple(wanted), tuple(ptx))


def _ask_driver() -> tuple[Version | None, tuple[int, ...]]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None, ()

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int(0)  # A call that fails leaves it so.
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    driver.cuInit(0)
    version, major, minor = ask("cuDriverGetVersion"), 75, 76  # Two values of CUdevice_attribute.
    devices = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    cards = {
        10 * ask("cuDeviceGetAttribute", major, device) + ask("cuDeviceGetAttribute", minor, device)
        for device in devices
    }
    return (version // 1000, version % 1000 // 10) if version else None, tuple(sorted(cards))


def _unwanted(torch: Torch | None) -> str | None:
    if os.environ.get("SAT_EXT_CUDA") == "0":
        return "sat_ext was built with SAT_EXT_CUDA=0. Install it again without that"
    if sys.platform != "linux":
        return "they are only built on Linux"
    if torch and not torch.cuda:
        return (
            f"sat_ext was built beside torch {torch.version}, which has no CUDA. "
            "For an NVIDIA card, install a torch that has, then install sat_ext again"
        )
    return None


def _newest(machine: Machine, torch: Torch | None) -> Version:
    """The newest CUDA that can be counted on where the kernels will run."""
    return machine.driver or (torch and torch.cuda) or (PYPI_MAJOR, 0)


def _usable(machine: Machine, refusals: list[str]) -> Iterator[Nvcc]:
    """Yields each nvcc whose code would run here, and notes why the others' would not."""
    for path in _candidates():
        try:
            nvcc = _examine(path)
        except NoCuda as reason:
            refusals.append(f"{path} {reason}")
            continue
        if machine.driver and nvcc.version[0] > machine.driver[0]:
            refusals.append(f"{path} is CUDA {nvcc.version[0]}, which is too new for the driver")
        elif not nvcc.targets(machine):
            refusals.append(f"{path} cannot compile for sm_{max(machine.cards)}")
        else:
            yield nvcc


def _candidates() -> list[Path]:
    home = os.environ.get("CUDA_HOME")
    system = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    from_pypi = [f"{folder}/nvidia/cu{PYPI_MAJOR}/bin/nvcc" for folder in sys.path]
    found = filter(None, map(shutil.which, system + from_pypi))
    return list(dict.fromkeys(Path(path).resolve() for path in found))


def _examine(path: Path) -> Nvcc:
    try:
        version = parse_version(output_of(path, "--version").partition("release")[2])
        if version < (12, 0):
            raise NoCuda("is older than CUDA 12, and so lacks C++20")
        codes = map(int, re.findall(r"sm_(\d+)\b", output_of(path, "--list-gpu-code")))
        architectures = tuple(sorted(code for code in codes if code >= OLDEST_CARD))
        # Even an empty source shows whether nvcc accepts this C++ compiler and C library.
        with tempfile.TemporaryDirectory() as folder:
            empty = ["-ptx", "-x", "cu", os.devnull, "-o", f"{folder}/empty.ptx"]
            log = output_of(*command(path), "--verbose", *empty)
    except (OSError, subprocess.CalledProcessError) as error:
        errors = re.findall(r"^(?!#\$).*(?:error|fatal).*", getattr(error, "stderr", ""), re.M)
        raise NoCuda(f"does not work here ({errors[0] if errors else error})") from error
    # nvcc may be a wrapper script, whose place says nothing about the toolkit's.
    home = re.findall(r"#\$ TOP=(.*)", log)
    return Nvcc(path, Path(home[-1]).resolve() if home else path.parents[1], version, architectures)
