"""CUDA tensors without CUDA kernels. A process decides that once, so each test starts its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sat_ext import ops

pytestmark = pytest.mark.cuda


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_command_runs_and_warns_once():
    done = python("-m", "sat_ext", "info", "--check", SAT_EXT_CUDA="0")
    assert done.stderr.count("for want of its CUDA kernels: SAT_EXT_CUDA=0 is set") == 1
    attack = next(line for line in done.stdout.splitlines() if line.startswith("cuda:0  attack"))
    assert "as a CUDA graph" in attack


def test_bad_arguments_and_labels_are_met_as_by_the_kernels():
    here = Path(__file__).parent
    files = [here / f"test_{name}.py" for name in ("errors", "cross_entropy", "integration")]
    chosen = "test_errors or label or inference_mode or loss_gradient"
    python("-m", "pytest", "-q", *files, "-m", "cuda", "-k", chosen, SAT_EXT_CUDA="0")


FIRST_CALL = """
import sys, torch
from sat_ext import ops
assert not torch.cuda.is_initialized()
if sys.argv[1:]:
    ops.cards.capabilities = lambda: [int(sys.argv[1])]
for _ in range(2):
    assert ops.linf_clip_(torch.tensor([-3.0, 0.5], device="cuda"), 1).tolist() == [-1, 0.5]
print(torch.ops.sat_ext.linf_clip_.default.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA))
"""


@pytest.mark.parametrize("other_card", [[], [61]], ids=["suitable", "older"])
def test_the_first_call_loads_the_kernels_unless_they_are_for_other_cards(other_card):
    if ops.build_info().cuda_missing:
        pytest.skip("needs the CUDA kernels")
    done = python("-W", "always", "-c", FIRST_CALL, *other_card)
    assert done.stdout.strip() == str(not other_card)
    assert done.stderr.count("a card is sm_61. Install sat_ext again") == len(other_card)
