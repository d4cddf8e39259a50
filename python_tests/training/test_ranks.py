"""Two gloo ranks on loopback, against one process on the same global batch."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sat_ext import train
from sat_ext.cli.devices import on_device
from sat_ext.data import Splits, TensorSplit
from sat_ext.registry import DEFENSES
from sat_ext.runtime import ranks
from sat_ext.training import loop
from sat_ext.training.settings import Settings

CASES = {
    "none": {"defense": "none"},
    "heaps within a rank": {"sharedness": 2},
    "heaps across ranks": {"sharedness": 3},
    "dense, one heap": {"sharedness": 8},
    "free": {"defense": "free"},
    "alternating": {"defense": "alternating"},
    "trades": {"defense": "trades", "sharedness": 8, "steps": 2},
    "l2": {"sharedness": 8, "norm": "l2", "eps": 0.5},
    "warm": {"defense": "warm", "sharedness": 8},
    "dense, warm": {"defense": "warm", "sharedness": 8},
    "pool": {"defense": "fictitious-play", "pool_passes": 1},
}
OWN_LOOPS = list(product(["shared", "warm", "free", "alternating", "fixed-pool"], [False, True]))


def run(case, options, **more):
    torch.manual_seed(0)
    dense = case.startswith("dense")
    images = torch.randint(256, (32, 3, 6, 6), dtype=torch.uint8)
    labels = torch.randint(3, (32, 6, 6) if dense else (32,))
    if dense:  # The ranks then count different numbers of pixels.
        labels = labels.masked_fill(torch.rand(32, 6, 1) < 0.4, 255).to(torch.uint8)
    parts = TensorSplit(images[:24], labels[:24]), TensorSplit(images[24:], labels[24:])
    norm = nn.BatchNorm2d(4) if case == "norm" else nn.Identity()
    model = nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.Tanh(), nn.Conv2d(4, 3, 1 if dense else 4))
    settings = Settings(epochs=2, batch_size=8, lr=0.05, precision="fp32", fast=False, **options)
    entry = train(model, Splits("noise", *parts, ("a", "b", "c"), dense), settings, **more)
    scores = [entry["accuracy"], *(record["loss"] for record in entry["history"])]
    return model.state_dict() | {"scores": torch.tensor(scores)}


def own_loop(name, across_ranks):
    """DDP wraps a module that owns the criterion, as in Lightning, and the ranks' seeds differ."""
    torch.manual_seed(ranks.rank())
    x, y, kind = torch.rand(8, 3, 6, 6), torch.randint(3, (8,)), DEFENSES[name]
    options = (
        {"data": (x, y), "pool_passes": 1, "pool_size": 1} if "data" in kind.arguments() else {}
    )
    model = nn.Conv2d(3, 3, 6)
    owner = Owner(model, kind(model, 0.1, across_ranks=across_ranks, fast=False, **options))
    wrapped, optimizer = DistributedDataParallel(owner), torch.optim.SGD(owner.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        with wrapped.no_sync():
            wrapped(x, y).backward()
        wrapped(x[:5], y[:5]).backward()
        optimizer.step()
    return (owner if across_ranks else model).state_dict()


class Owner(nn.Module):
    def __init__(self, model, criterion):
        super().__init__()
        self.model, self.criterion = model, criterion

    def forward(self, x, y):
        return self.criterion(x, y)


def worker(folder):
    def interrupt(progress):
        if progress.step == 4:
            raise KeyboardInterrupt

    rank = os.environ["RANK"]
    # As on separate machines, only the first rank has the run's folder.
    out = folder / f"run-{rank}"
    loop.CHECKPOINT_SECONDS = loop._TRAINING_PER_SAVING = 0
    with on_device("cpu"):
        results = {case: run(case, options) for case, options in (CASES | {"norm": {}}).items()}
        results |= {f"own {case}": own_loop(*case) for case in OWN_LOOPS}
        with pytest.raises(KeyboardInterrupt):
            run("norm", {}, out=out, progress=interrupt)
        results["resumed"] = run("norm", {}, out=out)
        with pytest.raises(FileExistsError, match="other seed"):
            run("norm", {"seed": 1}, out=out)
    for case, state in results.items():
        save_file(state, folder / f"{case}-{rank}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*torchrun, *loopback, __file__, folder]
    subprocess.run(command, env=os.environ | interface, check=True, timeout=300)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_one_process(folder, case):
    expected = run(case, CASES[case])
    for rank in range(2):
        found = load_file(folder / f"{case}-{rank}")
        torch.testing.assert_close(found, dict(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("case", OWN_LOOPS, ids=str)
def test_in_a_loop_of_the_users_own_the_ranks_end_equal(folder, case):
    first, second = (load_file(folder / f"own {case}-{rank}") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_with_batch_norm_the_ranks_end_equal_and_resume_exactly(folder):
    first = load_file(folder / "norm-0")
    assert first["1.num_batches_tracked"] == 6
    for other in ("norm-1", "resumed-0", "resumed-1"):
        torch.testing.assert_close(load_file(folder / other), first, atol=0, rtol=0)
    assert not (folder / "run-1").exists()


if __name__ == "__main__":
    worker(Path(sys.argv[1]))
