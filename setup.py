"""Builds the native libraries. docs/building.md lists the switches."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

CSRC = Path("csrc")
FLAGS = ["-O3", "-g0", *(CSRC / "flags.txt").read_text().split()]
NVCC_FLAGS = ["-O3", "-std=c++20", "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]
# Code for 8.0 also runs on 8.6 and 8.9. The driver compiles the PTX for cards not listed.
ARCHITECTURES = ["7.5", "8.0", "9.0", "10.0", "12.0"]


class NoCuda(Exception):
    """Says why the CUDA kernels cannot be built."""


@dataclass
class Toolkit:
    home: Path
    version: str
    architectures: str


def ask(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoCuda(f"nvcc did not run: {error}") from error
    return done.stdout + done.stderr


def find_toolkit() -> Toolkit:
    if os.environ.get("SAT_EXT_CUDA") == "0":
        raise NoCuda("the build was run with SAT_EXT_CUDA=0")
    if torch.version.cuda is None:
        raise NoCuda(f"the build used torch {torch.__version__}, which has no CUDA")
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
    if not (nvcc or home):
        nvcc = shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        raise NoCuda("the build found no nvcc; install a CUDA toolkit or set CUDA_HOME")
    version = re.findall(r"release (\d+\.\d+)", ask(nvcc, "--version"))[0]
    if version.split(".")[0] != torch.version.cuda.split(".")[0]:
        raise NoCuda(
            f"nvcc is CUDA {version} but the build's torch has CUDA {torch.version.cuda}; "
            "install a matching torch and pass --no-build-isolation to pip"
        )
    # nvcc may be a wrapper script, from whose place torch would guess the wrong toolkit.
    top = re.findall(r"#\$ TOP=(.*)", ask(nvcc, "--dryrun", "-x", "cu", "-c", os.devnull))
    known = ask(nvcc, "--list-gpu-code").split()
    default = ";".join(a for a in ARCHITECTURES if f"sm_{a.replace('.', '')}" in known) + "+PTX"
    return Toolkit(
        Path(top[0]).resolve() if top else Path(nvcc).parents[1],
        version,
        os.environ.get("TORCH_CUDA_ARCH_LIST") or default,
    )


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in CSRC.glob(pattern))


def op_library(kind, name: str, sources: list[str], libraries: list[str], **options) -> Extension:
    extension = kind(
        f"sat_ext.ops.{name}",
        files("core/*.cpp", *sources),
        include_dirs=[str(CSRC.resolve())],
        depends=files("*/*.h"),
        py_limited_api=True,
        **options,
    )
    # torch adds c10 and a shared CUDA runtime, which would tie the build to its own version.
    extension.libraries = libraries
    return extension


config = {"TORCH_VERSION": torch.__version__, "CUDA_VERSION": "", "CUDA_ARCHITECTURES": ""}
extensions = [
    Extension(
        "sat_ext.ops._build_info",
        files("bindings/build_info.cpp"),
        include_dirs=[str(CSRC.resolve()), *cpp_extension.include_paths()],
        # It uses no torch, and torch 2.11's pybind11 refuses to compile for the stable ABI.
        extra_compile_args=[*FLAGS, "-O0", "-UTORCH_TARGET_VERSION"],
    ),
    op_library(
        cpp_extension.CppExtension,
        "_cpu",
        ["cpu/*.cpp", "bindings/schemas.cpp", "bindings/cpu.cpp"],
        ["torch_cpu"],
        extra_compile_args=FLAGS,
    ),
]
try:
    toolkit = find_toolkit()
except NoCuda as reason:
    if os.environ.get("SAT_EXT_CUDA") == "1":
        sys.exit(f"sat_ext: SAT_EXT_CUDA=1, but {reason}")
    print(f"sat_ext: building for the CPU only, because {reason}", file=sys.stderr)
    config["CUDA_MISSING"] = str(reason)
else:
    cpp_extension.CUDA_HOME = str(toolkit.home)
    os.environ["TORCH_CUDA_ARCH_LIST"] = toolkit.architectures
    config.update(
        CUDA_VERSION=toolkit.version, CUDA_ARCHITECTURES=toolkit.architectures, CUDA_MISSING=""
    )
    extensions.append(
        op_library(
            cpp_extension.CUDAExtension,
            "_cuda",
            ["cuda/*.cu", "bindings/cuda.cpp"],
            ["torch_cpu", "torch_cuda", "cudart_static", "dl", "rt", "pthread"],
            extra_compile_args={"cxx": [*FLAGS, "-DUSE_CUDA"], "nvcc": NVCC_FLAGS},
        )
    )


class Build(cpp_extension.BuildExtension):
    def build_extension(self, extension: Extension) -> None:
        # A folder for each library, since they compile core/ with different flags.
        shared_temp = self.build_temp
        folder = Path(shared_temp, extension.name).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build_config.h").write_text(
            "".join(f"#define SAT_{name} {json.dumps(value)}\n" for name, value in config.items())
        )
        extension.include_dirs.append(str(folder))
        self.build_temp = str(folder)
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = shared_temp


setup(ext_modules=extensions, cmdclass={"build_ext": Build})
