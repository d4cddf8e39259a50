"""Folding BatchNorm and other per-channel affine steps into the weights of many layers at once.

It serves `sat_ext.accelerator`, and takes no part in autograd.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from sat_ext.ops import reference
from sat_ext.ops.library import native

_OPS = ("add", "sub", "mul", "div", "div_sqrt")  # In the order of `FoldOp` in csrc/core/fold.h.


class Step(NamedTuple):
    """One of `_OPS`, applied to each channel of a layer's output with `tensor + number`."""

    op: str
    tensor: Tensor | None = None
    """A float32 vector with one value, or one for each channel."""
    number: float = 0.0


class Fold(NamedTuple):
    """A linear layer, whose output channels are the first axis of `weight`, and what follows it."""

    weight: Tensor
    dtype: torch.dtype
    steps: Sequence[Step] = ()
    """The layer's own bias, if it has one, is the first of these."""
    shortcut: Sequence[Step] = ()
    """The steps of a layer whose output is added to this one's. Their bias joins this one's."""
    layout: torch.memory_format = torch.contiguous_format


Folded = tuple[Tensor, Tensor | None]
"""A weight, and a bias unless there were no steps."""


def fold(layers: Sequence[Fold]) -> list[Folded]:
    """Each layer's weight and bias with its steps folded in, in its `dtype` and `layout`.

    A GPU does about 200 layers in one launch. A weight that needs no change is returned itself.
    """
    results: list[Folded] = []
    work = []
    for weight, dtype, steps, shortcut, layout in layers:
        out = torch.empty_like(weight, dtype=dtype, memory_format=layout)
        biased = bool(steps or shortcut)
        if not biased and dtype == weight.dtype and out.stride() == weight.stride():
            results.append((weight, None))
            continue
        bias = out.new_empty(out.shape[0] if biased else 0)
        results.append((out, bias if biased else None))
        work.append((out, bias, weight.float(), steps, shortcut))
    if work:
        outs, biases, weights, *chains = zip(*work, strict=True)
        _run(outs, biases, weights, [chain for pair in zip(*chains, strict=True) for chain in pair])
    return results


def _run(
    outs: Sequence[Tensor],
    biases: Sequence[Tensor],
    weights: Sequence[Tensor],
    chains: list[Sequence[Step]],
) -> None:
    steps = [step for chain in chains for step in chain]
    nothing = weights[0].new_empty(0)
    ops = [_OPS.index(step.op) for step in steps]
    operands = [nothing if step.tensor is None else step.tensor for step in steps]
    numbers = [step.number for step in steps]
    _fold_out(outs, biases, weights, [len(chain) for chain in chains], ops, operands, numbers)


@native
def _fold_out(
    outs: Sequence[Tensor],
    biases: Sequence[Tensor],
    weights: Sequence[Tensor],
    counts: Sequence[int],
    ops: Sequence[int],
    operands: Sequence[Tensor],
    numbers: Sequence[float],
) -> None:
    """Each weight has two `counts`: of its own steps, and of its shortcut's. Empty means none."""
    tensors = [operand if operand.numel() else None for operand in operands]
    steps = zip([_OPS[op] for op in ops], tensors, numbers, strict=True)
    chains = [list(islice(steps, count)) for count in counts]
    results = map(reference.fold, weights, chains[::2], chains[1::2])
    for out, bias, (weight, offset) in zip(outs, biases, results, strict=True):
        out.copy_(weight)
        if bias.numel():
            bias.copy_(offset)
