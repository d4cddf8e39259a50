"""Compiles sources side by side, and keeps the objects for the next build.

An object is named after all that decides its content. Paths and times are left out, because an
isolated build finds its tools in a new temporary folder every time.
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CSRC = Path("csrc")
OBJECTS = Path("build", "objects")
CXX = shlex.split(os.environ.get("CXX") or "c++")

Version = tuple[int, int]


def parse_version(text: str) -> Version:
    major, minor = re.findall(r"(\d+)\.(\d+)", text)[0]
    return int(major), int(minor)


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def cxx_version() -> str:
    if not shutil.which(CXX[0]):
        sys.exit(f"sat_ext: the build needs a C++20 compiler, and found no {CXX[0]}")
    return output_of(*CXX, "--version").splitlines()[0]


@dataclass(frozen=True)
class Job:
    source: Path
    command: Sequence[str]  # The compiler, and the options that only say where files are.
    flags: Sequence[str]
    versions: str  # Those of the compiler and of the headers that lie outside csrc/.

    def run(self) -> Path:
        digest = hashlib.sha256(repr((self.flags, self.versions)).encode())
        for path in sorted(_with_headers(self.source, set())):
            digest.update(path.read_bytes())
        folder = OBJECTS / self.source.relative_to(CSRC)
        result = folder / f"{digest.hexdigest()[:16]}.o"
        if not result.exists():
            print(f"compiling {self.source}\n", end="", flush=True)  # In one piece, among threads.
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            partial = folder / "partial.o"
            command = [*self.command, *self.flags, "-c", str(self.source), "-o", str(partial)]
            if subprocess.run(command).returncode:
                way_out = "; SAT_EXT_CUDA=0 builds without it" * (self.source.suffix == ".cu")
                sys.exit(f"{shlex.join(command)}\nsat_ext: {self.source} did not compile{way_out}")
            partial.rename(result)
        return result


def compile_all(jobs: Sequence[Job]) -> dict[Path, Path]:
    """Returns each source's object."""
    # The kernels take longest, so they start first and the rest fills the gaps.
    jobs = sorted(jobs, key=lambda j: (j.source.parent.name not in ("cpu", "cuda"), -_size(j)))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", 0)) or cores) as pool:
        return dict(zip((job.source for job in jobs), pool.map(Job.run, jobs), strict=True))


def _size(job: Job) -> int:
    return sum(path.stat().st_size for path in _with_headers(job.source, set()))


def _with_headers(path: Path, found: set[Path]) -> set[Path]:
    found.add(path)
    for name in re.findall(r'#\s*include "(.+?)"', path.read_text(encoding="utf-8")):
        for header in (CSRC / name, path.parent / name):
            if header.exists() and header not in found:
                _with_headers(header, found)
    return found
