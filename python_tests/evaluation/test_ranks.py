"""Two gloo ranks on loopback, with seeds of their own and shards of different sizes."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from sat_ext import HeapAdversary, evaluate, universal_attack, universal_robustness
from sat_ext.cli.devices import on_device
from sat_ext.runtime.ranks import values_of_all


def worker():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(6, 3), 0.2 + 0.6 * torch.rand(21, 6), torch.randint(3, (21,))
    torch.manual_seed(1 + dist.get_rank())
    together = {"across_ranks": True, "fast": False}

    uap = universal_attack(model, (x, y), 0.1, budget=100, **together)
    assert torch.equal(*values_of_all(uap.delta))
    assert len(uap.fitted_on) == len(x)
    test = x.flip(1), y
    assert evaluate(model, test, uap, across_ranks=True) == evaluate(model, test, uap)

    by_scores = universal_attack(model, (x, y), 0.1, method="scores", budget=500, **together)
    assert torch.equal(*values_of_all(by_scores.delta)) and by_scores.delta.any()

    # Shifted by one, so that no rank scores an image that it fits on itself.
    with pytest.raises(ValueError, match="20 of 20 test images"):
        universal_robustness(model, (x, y), (x[1:], y[1:]), **together)

    own = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    adversary = HeapAdversary(model, 0.1, 4, 1, step_size=0.01, **together)
    torch.testing.assert_close(*values_of_all(adversary(x[own], y[own]) - x[own]))


def test_ranks_agree_and_see_each_others_images():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *loopback, __file__], check=True, timeout=120)


if __name__ == "__main__":
    with on_device("cpu"):
        worker()
