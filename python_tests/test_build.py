"""The build's decisions, on made-up machines with scripts for nvcc."""

import ctypes
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from build_support import backend, compiler, cuda, libtorch
from build_support.libtorch import Torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is only built on Linux")

CODES = {
    "11.8": [70, 75, 80, 86, 90],
    "12.4": [60, 70, 75, 80, 86, 89, 90],
    "12.9": [60, 70, 75, 80, 86, 89, 90, 100, 120],
    "13.0": [75, 80, 86, 89, 90, 100, 120],
    "13.2": [75, 80, 86, 89, 90, 100, 120],
}
CU12, CU13 = Torch(Path(), "2.11.0", (12, 8)), Torch(Path(), "2.14.1", (13, 0))


def write_nvcc(home, version, compiles="true"):
    path = home / "bin" / "nvcc"
    path.parent.mkdir(parents=True)
    path.write_text(f"""#!/bin/sh
case $1 in
  --version) echo "Copyright 2005-2026. Cuda compilation tools, release {version}, V{version}.1";;
  --list-gpu-code) echo {" ".join(f"sm_{code}" for code in CODES[version])};;
  *) {compiles};;
esac""")
    path.chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(driver, cards, toolkit)` sets one up, and returns where PyPI's nvcc would go."""
    for name in ("SAT_EXT_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.setattr(cuda.platform, "machine", lambda: "x86_64")
    candidates = cuda._candidates
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        cuda, "_candidates", lambda: [p for p in candidates() if tmp_path in p.parents]
    )

    def set_up(driver, cards, toolkit, compiles="true"):
        monkeypatch.setattr(cuda, "_ask_driver", lambda: (driver, tuple(cards)))
        if toolkit:
            write_nvcc(tmp_path / "toolkit", toolkit, compiles)
        return tmp_path / "nvidia" / "cu13"

    return set_up


def install(torch, pypi):
    """Does what pip does, and returns the source of nvcc and its targets."""
    if cuda.requirements(torch):
        write_nvcc(pypi, "13.0")
    nvcc, targets = cuda.choose(torch)
    return "PyPI" if nvcc.home == pypi else "own", " ".join(targets)


@pytest.mark.parametrize(
    ("torch", "driver", "cards", "toolkit", "expected"),
    [
        (CU13, (13, 0), [86], None, ("PyPI", "sm_86 compute_86")),
        (CU12, (13, 0), [86], None, ("PyPI", "sm_86 compute_86")),
        (CU13, (13, 0), [86], "11.8", ("PyPI", "sm_86 compute_86")),
        (CU13, (13, 0), [86], "12.4", ("own", "sm_86 compute_86")),
        (CU13, (13, 0), [120], "12.4", ("PyPI", "sm_120 compute_120")),
        (CU12, (12, 8), [120], "12.4", ("own", "compute_90")),
        (CU12, (12, 8), [70], "12.4", ("own", "sm_70 compute_70")),
        (CU13, (13, 0), [61, 75, 90], "13.0", ("own", "sm_75 compute_75 sm_90 compute_90")),
        (CU13, None, [], None, ("PyPI", "compute_75")),
        (CU13, None, [], "13.0", ("own", "compute_75")),
        (CU13, None, [], "13.2", ("PyPI", "compute_75")),
        (CU12, None, [], "12.9", ("own", "compute_70")),
    ],
)
def test_choice_of_nvcc_and_targets(machine, torch, driver, cards, toolkit, expected):
    assert install(torch, machine(driver, cards, toolkit)) == expected


@pytest.mark.parametrize(
    ("torch", "driver", "cards", "toolkit", "reason"),
    [
        (CU12, (12, 8), [80], None, "found no nvcc. Install CUDA 12's nvcc"),
        (CU12, (12, 8), [80], "13.0", "too new for the driver. Install CUDA 12's nvcc"),
        (CU12, (13, 0), [70], "13.0", "cannot compile for sm_70. Install CUDA 12's nvcc"),
        (CU12, (12, 8), [60], "12.4", "compute capability 7.0"),
        (Torch(Path(), "2.13.0+cpu", None), (13, 0), [80], None, "which has no CUDA"),
    ],
)
def test_nothing_is_fetched_where_it_would_not_help(machine, torch, driver, cards, toolkit, reason):
    machine(driver, cards, toolkit)
    assert cuda.requirements(torch) == []
    with pytest.raises(cuda.NoCuda, match=reason):
        cuda.choose(torch)


def test_a_toolkit_that_refuses_the_compiler_is_passed_over(machine):
    pypi = machine((13, 1), [80], "12.4", "echo 'error: unsupported GNU version' >&2; exit 1")
    with pytest.raises(cuda.NoCuda, match="unsupported GNU version"):
        cuda.choose(CU13)
    assert cuda.requirements(CU13)[0].endswith(">=13,<13.2")
    assert install(CU13, pypi) == ("PyPI", "sm_80 compute_80")


def test_a_list_of_architectures_overrides_the_cards(machine, monkeypatch):
    pypi = machine((13, 0), [86], "13.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.0 9.0a;12.0+PTX")
    assert install(CU13, pypi) == ("own", "sm_75 sm_80 sm_90 sm_120 compute_120")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Ampere")
    with pytest.raises(SystemExit, match="holds Ampere"):
        cuda.choose(CU13)


DRIVER = """extern "C" {
int cuInit(int) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 12080, 0; }
int cuDeviceGetCount(int* count) { return *count = 3, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int capabilities[][2] = {{12, 0}, {8, 6}, {8, 6}};
  return *value = capabilities[device][attribute - 75], 0;
}}"""


def test_the_driver_is_asked_for_its_version_and_cards(monkeypatch, tmp_path):
    path = tmp_path / "driver.so"
    command = [*compiler.CXX, "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    driver = ctypes.CDLL(path)
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert cuda.this_machine() == cuda.Machine((12, 8), cards=(86, 120), ptx=(86, 120))


def test_a_mac_needs_torch_and_no_nvcc(machine, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(libtorch, "installed", lambda: None)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert backend.get_requires_for_build_editable() == ["torch>=2.11"]


def test_only_headers_are_taken_from_a_downloaded_torch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "NO_INDEX": "1",
        "FIND_LINKS": tmp_path,
        "CONFIG_FILE": "/dev/null",
    }.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    monkeypatch.delenv("PIP_CONSTRAINT", raising=False)
    assert libtorch.download() is None
    with zipfile.ZipFile("torch-2.12.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch/version.py", "__version__ = '2.12.0'\ncuda = '12.8'")
        wheel.writestr("torch/include/torch/library.h", "")
        wheel.writestr("torch/nn/linear.py", "")
        metadata = "Metadata-Version: 2.1\nName: torch\nVersion: 2.12.0\nRequires-Dist: absent\n"
        wheel.writestr("torch-2.12.0.dist-info/METADATA", metadata)
        wheel.writestr("torch-2.12.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    torch = libtorch.download()
    assert (torch.version, torch.cuda) == ("2.12.0", (12, 8))
    files = {path.name for path in torch.folder.rglob("*") if path.is_file()}
    assert files == {"version.py", "library.h", "libtorch_cpu.so", "libtorch_cuda.so"}


def test_only_what_changed_is_compiled_again(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    Path("csrc").mkdir()
    sources = {"a.cpp": '#include "b.h"', "b.h": '#include "c.h"', "c.h": "", "d.cpp": ""}
    for name, text in sources.items():
        Path("csrc", name).write_text(text)

    def compiled(flag, place):
        command = [*compiler.CXX, f"-I{place}"]
        paths = [Path("csrc", name) for name in ("a.cpp", "d.cpp")]
        objects = compiler.compile_all([compiler.Job(path, command, [flag], "") for path in paths])
        assert sorted(objects.values()) == sorted(compiler.OBJECTS.rglob("*.o"))
        printed = capsys.readouterr().out
        return [path.name for path in paths if str(path) in printed]

    assert compiled("-O1", "here") == ["a.cpp", "d.cpp"]
    assert compiled("-O1", "there") == []
    Path("csrc/c.h").write_text("int c;")
    assert compiled("-O1", "there") == ["a.cpp"]
    assert compiled("-O2", "there") == ["a.cpp", "d.cpp"]
    Path("csrc/c.h").write_text("no C++")
    with pytest.raises(SystemExit, match=r"a\.cpp did not compile"):
        compiled("-O2", "there")
