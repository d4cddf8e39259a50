"""Finds what the build needs of torch: its headers, and the names of two of its libraries."""

import importlib.util
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from build_support.compiler import CXX, Version, cxx_version, parse_version

OLDEST = (2, 11)
REQUIREMENT = "torch>={}.{}".format(*OLDEST)
DOWNLOADED = Path("build", "torch")

# pip isolates a build through PYTHONPATH. Without it, Python sees where the package will go.
_TARGET_PYTHON = [sys.executable, "-E", "-P"]


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda: Version | None


def installed() -> Torch | None:
    """The torch that the build can import, or else that of the environment being installed to."""
    if (spec := importlib.util.find_spec("torch")) and spec.origin:
        return _read(Path(spec.origin).parent)
    ask = "from importlib.util import find_spec; print(find_spec('torch').origin)"
    done = subprocess.run([*_TARGET_PYTHON, "-c", ask], capture_output=True, text=True)
    return None if done.returncode else _read(Path(done.stdout.splitlines()[-1]).parent)


def download() -> Torch | None:
    """Takes the headers from torch's wheel, which pip then has in its cache for the install."""
    shutil.rmtree(DOWNLOADED, ignore_errors=True)
    if sys.platform != "linux":  # Elsewhere torch is small, and the linker needs its real library.
        return None
    cxx_version()  # A missing compiler is better reported before the download than after it.
    with tempfile.TemporaryDirectory() as folder:
        options = ["--no-deps", "--only-binary=:all:", "--retries=1", "--dest", folder]
        command = [*_TARGET_PYTHON, "-m", "pip", "download", *options, REQUIREMENT]
        if subprocess.run(command).returncode:
            return None
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            needed = re.compile(r"torch/(version\.py|include/(torch|c10)/)")
            wheel.extractall(DOWNLOADED.parent, [n for n in wheel.namelist() if needed.match(n)])
    # Linking only records a library's name, so an empty one serves. torch loads the real ones.
    (DOWNLOADED / "lib").mkdir()
    for name in ("libtorch_cpu.so", "libtorch_cuda.so"):
        empty = ["-shared", "-x", "c++", "/dev/null", f"-Wl,-soname,{name}"]
        subprocess.run([*CXX, *empty, "-o", DOWNLOADED / "lib" / name], check=True)
    return _read(DOWNLOADED)


def find() -> Torch:
    if torch := installed() or _read(DOWNLOADED):
        return torch
    sys.exit(f"sat_ext: the build needs {REQUIREMENT}: install it, or drop --no-build-isolation")


def _read(folder: Path) -> Torch | None:
    """Describes a torch that is new enough, without the seconds that importing it would take."""
    if not (folder / "version.py").exists():
        return None
    facts = runpy.run_path(str(folder / "version.py"))
    if parse_version(facts["__version__"]) < OLDEST:
        return None
    cuda = parse_version(facts["cuda"]) if facts["cuda"] else None
    return Torch(folder.resolve(), facts["__version__"], cuda)
