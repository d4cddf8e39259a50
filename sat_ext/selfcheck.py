"""Compares the kernels and a whole attack, on one device, with their plain-PyTorch definitions."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sat_ext
from sat_ext.ops import reference
from sat_ext.ops.library import PORTABLE
from sat_ext.ops.samples import compare, samples

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The kernels take different paths for short and long heaps, aligned and unaligned rows, few and
# many classes, and the two layouts. Each case is a shape, and whether it is channels-last.
CASES = (((5, 3, 5), False), ((70, 3, 8, 8), False), ((6, 19, 7, 8), True), ((9, 1000), False))


class Outcome(NamedTuple):
    name: str
    passed: bool
    detail: str


def check(device: torch.device) -> Iterator[Outcome]:
    for name in PORTABLE:
        yield _outcome(name.removesuffix("_out"), partial(_check_kernel, name, device))
    yield _outcome("attack", partial(_check_attack, device))


def _outcome(name: str, run: Callable[[], str]) -> Outcome:
    try:
        return Outcome(name, True, run())
    except Exception as error:  # A kernel that does not start is a finding too.
        return Outcome(
            name, False, " ".join([*getattr(error, "__notes__", []), *str(error).split()])
        )


def _check_kernel(name: str, device: torch.device) -> str:
    for dtype, (shape, channels_last) in product(DTYPES, CASES):
        try:
            # A card approximates exp, and adds a thousand classes in an order of its own.
            compare(name, samples(dtype, shape, channels_last)[name], device, rtol=1e-5)
        except AssertionError as error:
            error.add_note(f"for {dtype} {list(shape)},")
            raise
    return ""


def _check_attack(device: torch.device) -> str:
    """Each call has new images and weights, so a graph that replays stale ones fails."""
    eps, sharedness, steps = 8 / 255, 4, 2
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        calls = [(_model(), torch.rand(16, 3, 16, 16), torch.randint(10, (16,))) for _ in range(5)]
    model = deepcopy(calls[0][0]).to(device)
    adversary = sat_ext.HeapAdversary(model, eps, sharedness, steps, cap=None, random_start=False)
    least = 1.0
    for twin, x, y in calls:
        model.load_state_dict(twin.state_dict())
        actual = adversary(x.to(device), y.to(device)).cpu()
        expected = _plain_attack(twin, x, y, eps, sharedness, steps)
        least = min(least, torch.isclose(actual, expected, atol=eps / 100).float().mean().item())
        # Half precision flips the sign of some small gradients. By chance about 35% would agree.
        if least < 0.8 or not (actual - x).abs().max() <= eps * 1.001:
            raise AssertionError(f"{least:.0%} of pixels agree; {adversary.execution}")
    return f"{least:.0%} of pixels agree; {adversary.execution}"


def _model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 8 * 8, 10)),
    ).eval()


def _plain_attack(
    model: nn.Module, x: Tensor, y: Tensor, eps: float, sharedness: int, steps: int
) -> Tensor:
    delta, x_adv = torch.zeros_like(x[::sharedness]), x.clone()
    for _ in range(steps):
        grad = torch.func.grad(lambda images: F.cross_entropy(model(images), y))(x_adv).detach()
        reference.heap_step_(delta, x_adv, x, grad, sharedness, 2 * eps / steps, eps)
    return x_adv
