"""Sample arguments for every registered op, shared by `sat-ext info --check` and the tests."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from sat_ext.ops import fold, layers  # noqa: F401 - Importing fold puts its op in PORTABLE.
from sat_ext.ops.library import PORTABLE


def samples(
    dtype: torch.dtype = torch.float32,
    shape: Sequence[int] = (5, 3, 4),
    channels_last: bool = False,
) -> dict[str, tuple[Any, ...]]:
    """Arguments on the CPU by op name, with images and logits of this dtype, shape and layout."""
    generator = torch.Generator().manual_seed(0)

    def rand(*shape: int) -> Tensor:
        """Multiples of 1/64 sum exactly in any order, so no sign depends on the order."""
        return torch.randint(1, 64, shape, generator=generator, device="cpu") / 64

    def batch(rows: int) -> Tensor:
        if channels_last:
            return rand(rows, *sides, channels).movedim(-1, 1)
        return rand(rows, channels, *sides)

    def images() -> Tensor:
        return batch(rows).to(dtype)

    def maps(side: int) -> Tensor:
        return (rand(rows, side, side, 8) - 0.5).permute(0, 3, 1, 2).to(dtype)

    rows, channels, *sides = shape
    sharedness, ones = rows // 2, [1] * len(sides)
    heaps = -(-rows // sharedness)
    x, grad, delta, eps = images(), images() - 0.5, batch(heaps) - 0.5, rand(heaps, 1, *ones)
    bounds = rand(1, channels, *ones), 0.0, None, 1.0
    logits = 8 * grad
    target = torch.randint(channels, (rows, *sides), generator=generator, device="cpu")
    cap = torch.nn.functional.cross_entropy(logits.float(), target).item()
    target.view(-1)[0] = -100
    pooling = layers.Pooling([3, 3], [2, 2], [1, 1])
    winners = layers.relu_max_pool(maps(6), pooling)[1]
    return {
        "heap_sum_out": (delta, grad, sharedness, True),
        "heap_apply_out": (images(), x, delta, sharedness, *bounds),
        "sign_step_": (delta, batch(heaps) - 0.5, None, 0.1, eps, 0.0),
        "linf_clip_": (delta, None, 0.25),
        "heap_step_": (delta, images(), x, grad, sharedness, None, 0.1, eps, 0.0, *bounds),
        "l2_move_": (
            *(delta, images(), delta.new_zeros(2**18 + 8 * delta.numel(), dtype=torch.uint8)),
            *(x, grad, sharedness, 1 + rand(1, channels, *ones), None, 4.0, 8 * eps, 0.0, *bounds),
        ),
        "capped_cross_entropy_out": (
            *(rand(rows, *sides), images(), rand(rows, *sides)),
            *(logits, target, rand(channels), None, cap, -100, 0.1),
        ),
        "scale_relu_out": (maps(6), maps(6), rand(8), rand(8)),
        "relu_backward_out": (maps(6), maps(6), maps(6), maps(6), rand(8)),
        "relu_max_pool_out": (maps(3), maps(3), maps(6), *pooling),
        "relu_max_pool_backward_out": (maps(6), winners, maps(3), *pooling),
        "fold_out": (
            *([maps(3), rand(5)], [rand(rows).to(dtype), rand(0)], [rand(rows, 8, 3, 3), rand(5)]),
            *([3, 1, 0, 0], [1, 4, 2, 0], [rand(rows), rand(rows), rand(0), rand(1)]),
            [0.0, 0.1, 2.0, 0.0],
        ),
    }


def copied(arguments: Sequence[Any], device: torch.device | str) -> tuple[Any, ...]:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), tuple(arguments))


def compare(
    name: str, arguments: Sequence[Any], device: torch.device | str, rtol: float = 1.3e-6
) -> None:
    """Raises AssertionError unless the op leaves what its definition leaves on the CPU."""
    op = getattr(torch.ops.sat_ext, name).default
    actual, expected = copied(arguments, device), copied(arguments, "cpu")
    op(*actual)
    PORTABLE[name](*expected)
    for argument, *pair in zip(op._schema.arguments, actual, expected, strict=True):
        if argument.name != "workspace":  # What is left there is the kernel's own affair.
            _assert_close(argument.name, *pair, rtol=rtol)


def _assert_close(name: str, actual: Any, expected: Any, *, rtol: float) -> None:
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            _assert_close(name, *pair, rtol=rtol)
    elif isinstance(expected, Tensor):
        # A definition may round twice where its kernel rounds once.
        rtol = max(2 * torch.finfo(expected.dtype).eps, rtol) if expected.is_floating_point() else 0
        assert_close(actual.cpu(), expected, rtol=rtol, atol=1e-5, msg=f"{name}: {{}}".format)
