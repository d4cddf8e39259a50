"""The kernel benchmark's contenders agree and its report is right. Nothing here checks a time."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    for name in ("measure", "report"):
        importlib.import_module(f"benchmarks.kernels.{name}")
    return importlib.import_module("benchmarks.kernels")


def check(kernels, case, device, **extra):
    contest = kernels.contenders.CONTESTS[case.op](case, device)
    kernels.measure.check_agreement(case, contest, contest.contenders | extra, contest.buffers())


def test_contenders_agree_and_a_wrong_one_is_caught(kernels, device):
    for op in kernels.contenders.CONTESTS:
        for sharedness in (1, 2, 5) if "heap" in op else (1,):
            case = kernels.cases.Case(op, "awkward", (5, 3, 4, 7), sharedness, "bf16", "nhwc")
            check(kernels, case, device)
    case = kernels.cases.Case("linf_clip_", "awkward", (5, 3, 4, 7), 1, "fp32", "nchw")
    with pytest.raises(AssertionError, match="idle differs from ours"):
        check(kernels, case, device, idle=lambda buffers: buffers.delta)


def test_a_missed_target_is_reported(kernels):
    row = {"op": "heap_step_", "kind": "large", "shape": [8, 3], "sharedness": 2}
    row |= {"dtype": "fp32", "layout": "nchw", "us": {"ours": 100, "eager": 400, "copy": 80}}
    table = kernels.report.target_table({"device": "cpu", "rows": [row]})
    assert "copy bandwidth | 0.85 | 0 of 1 | 0.80 to 0.80" in table
    assert "over eager | 3 | 1 of 1 | 4.00 to 4.00" in table
