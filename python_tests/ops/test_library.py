import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sat_ext import ops
from sat_ext.ops import cards


def test_build_info_says_what_serves_cuda():
    info = ops.build_info()
    registered = torch._C._dispatch_dump("sat_ext::linf_clip_")
    assert ("bindings/cuda.cpp" in registered) == (info.cuda_missing is None)
    assert info.cuda_missing or info.cuda_architectures


@pytest.mark.parametrize(
    ("built", "targets", "driver", "present", "problem"),
    [
        ("13.0", "sm_80 compute_80", (13, 0), [80, 86, 120], None),
        ("13.0", "compute_75", (13, 2), [75, 90], None),
        ("13.2", "sm_80", (13, 0), [89], None),
        ("12.6", "sm_70 compute_70", (13, 0), [70], None),
        ("13.0", "sm_86 compute_86", (13, 0), [86, 80], "a card is sm_80"),
        ("13.0", "sm_80", (13, 0), [90], "a card is sm_90"),
        ("13.0", "sm_100", (13, 0), [120], "a card is sm_120"),
        ("13.0", "compute_75", (13, 0), [70], "a card is sm_70"),
        ("13.0", "sm_80", (12, 9), [80], "the driver stops at 12.9"),
        ("13.2", "compute_75", (13, 0), [80], "the driver stops at 13.0"),
    ],
)
def test_code_is_matched_with_cards_and_driver(
    monkeypatch, built, targets, driver, present, problem
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cards, "driver_version", lambda: driver)
    monkeypatch.setattr(cards, "capabilities", lambda: present)
    reason = cards.mismatch(built, targets.split())
    assert reason is None if problem is None else problem in reason


def test_a_card_that_torch_cannot_use_does_not_count(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(6, 1), (8, 9)].__getitem__)
    assert cards.capabilities() == [89]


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
