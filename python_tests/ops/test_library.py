import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sat_ext import ops


def test_build_info_says_what_serves_cuda():
    info = ops.build_info()
    registered = torch._C._dispatch_dump("sat_ext::linf_clip_")
    assert ("bindings/cuda.cpp" in registered) == (info.cuda_missing is None)
    assert info.cuda_missing or info.cuda_architectures


def test_a_cuda_tensor_without_cuda_kernels_gets_the_reason():
    reason = ops.build_info().cuda_missing
    if reason is None:
        pytest.skip("the CUDA kernels are built")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(RuntimeError) as error:
        torch.ops.sat_ext.linf_clip_.default.redispatch(keys, torch.zeros(1), None, 1.0)
    assert reason in str(error.value)


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    unbuilt = tmp_path / "sat_ext" / "ops"
    shutil.copytree(Path(ops.__file__).parent, unbuilt, ignore=shutil.ignore_patterns("*.so"))
    (unbuilt.parent / "__init__.py").touch()
    command = [sys.executable, "-c", "import sat_ext.ops"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "is not built: run `pip install -e .`" in done.stderr


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nm"), reason="needs GNU nm")
def test_libraries_use_only_the_stable_abi():
    names = ["_cpu"] if ops.build_info().cuda_missing else ["_cpu", "_cuda"]
    for name in names:
        path = importlib.util.find_spec(f"sat_ext.ops.{name}").origin
        symbols = subprocess.check_output(["nm", "-DCu", path], text=True)
        assert "aoti_torch" in symbols
        assert not [line for line in symbols.splitlines() if " at::" in line or "c10::" in line]
