"""Builds the native libraries. docs/building.md lists the switches."""

import json
import os
import shlex
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

from build_support import cuda, libtorch
from build_support.compiler import CSRC, CXX, Job, compile_all, cxx_version

FLAGS = [
    *["-O3", "-DNDEBUG", "-fPIC", *(CSRC / "flags.txt").read_text().split()],
    *shlex.split(os.environ.get("CXXFLAGS", "")),
]
NVCC_FLAGS = [
    "-O1",  # It only affects the host's choice of a kernel: device code is always optimised.
    *["--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden"],
    "-Xfatbin=-compress-all",
]


def files(*patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in CSRC.glob(pattern))


CORE = files("core/*.cpp")
CPU = files("cpu/*.cpp", "bindings/schemas.cpp", "bindings/cpu.cpp")
KERNELS, CUDA_BINDINGS = files("cuda/*.cu"), CSRC / "bindings/cuda.cpp"
BUILD_INFO = CSRC / "bindings/build_info.cpp"


class Build(build_ext):
    """Compiles both libraries' sources together, and leaves the linking to setuptools."""

    def run(self) -> None:
        torch, compiler = libtorch.find(), cxx_version()
        info = {"compiler": compiler, "torch_version": torch.version}
        includes, versions = [f"-I{CSRC}", f"-I{torch.folder}/include"], repr(info)
        jobs = [Job(source, [*CXX, *includes], FLAGS, versions) for source in CORE + CPU]
        link_torch = [f"-L{torch.folder}/lib", "-ltorch_cpu"]
        if sys.platform == "linux":  # Some linkers would drop libtorch.download()'s empty ones.
            link_torch.insert(0, "-Wl,--no-as-needed")
        libraries = {"_cpu": ([*CORE, *CPU, BUILD_INFO], link_torch)}

        try:
            nvcc, targets = cuda.choose(torch)
        except cuda.NoCuda as reason:
            if os.environ.get("SAT_EXT_CUDA") == "1":
                sys.exit(f"sat_ext: SAT_EXT_CUDA=1, but there can be no CUDA kernels: {reason}")
            print(f"sat_ext: no CUDA kernels: {reason}", file=sys.stderr)
            info["cuda_missing"] = str(reason)
        else:
            print(f"sat_ext: {nvcc.path} builds for {' '.join(targets)}", file=sys.stderr)
            info["cuda_version"] = "{}.{}".format(*nvcc.version)
            info["cuda_architectures"] = " ".join(targets)
            codes = [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in targets]
            command = [*cuda.command(nvcc.path), *includes]
            jobs += [Job(source, command, NVCC_FLAGS + codes, repr(info)) for source in KERNELS]
            jobs.append(Job(CUDA_BINDINGS, [*CXX, *includes], [*FLAGS, "-DUSE_CUDA"], versions))
            runtime = [f"-L{folder}" for folder in nvcc.library_folders()]
            runtime += ["-lcudart_static", "-ldl", "-lrt", "-lpthread"]
            link_cuda = [*link_torch, "-ltorch_cuda", *runtime]
            libraries["_cuda"] = ([*CORE, *KERNELS, CUDA_BINDINGS], link_cuda)

        literal = json.dumps(json.dumps(info))
        jobs.append(Job(BUILD_INFO, [*CXX, *includes], [*FLAGS, f"-DSAT_BUILD={literal}"], ""))
        self.link(libraries, compile_all(jobs))

    def link(
        self, libraries: dict[str, tuple[list[Path], list[str]]], objects: dict[Path, Path]
    ) -> None:
        for extension in list(self.extensions):
            if library := libraries.get(extension.name.removeprefix("sat_ext.ops.")):
                sources, extension.extra_link_args = library
                extension.extra_objects = [str(objects[source]) for source in sources]
            else:  # An earlier build may have left it behind.
                Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
                self.extensions.remove(extension)
        self.force = True
        super().run()


setup(
    ext_modules=[
        Extension(f"sat_ext.ops.{name}", [], language="c++", py_limited_api=True)
        for name in ("_cpu", "_cuda")
    ],
    cmdclass={"build_ext": Build},
)
