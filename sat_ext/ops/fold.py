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


def fold(layers: Sequence[Fold]) -> list[tuple[Tensor, Tensor | None]]:
    """Each layer's weight and bias with its steps folded in. Without steps the bias is None.

    A GPU does up to 200 layers in one launch. A weight that needs no change is returned itself.
    """
    results: list[tuple[Tensor, Tensor | None]] = []
    outs, biases, weights, counts, steps = [], [], [], [], list[Step]()
    for weight, dtype, own, shortcut, layout in layers:
        if not (own or shortcut) and weight.dtype == dtype and _is_laid_out(weight, layout):
            results.append((weight, None))
            continue
        outs.append(out := torch.empty_like(weight, dtype=dtype, memory_format=layout))
        biases.append(out.new_empty(out.shape[0] if own or shortcut else 0))
        weights.append(weight.float())
        counts += [len(own), len(shortcut)]
        steps += [*own, *shortcut]
        results.append((out, biases[-1] if own or shortcut else None))
    if outs:
        ops, nothing = [_OPS.index(step.op) for step in steps], weights[0].new_empty(0)
        operands = [nothing if step.tensor is None else step.tensor for step in steps]
        _fold_out(outs, biases, weights, counts, ops, operands, [step.number for step in steps])
    return results


def _is_laid_out(weight: Tensor, layout: torch.memory_format) -> bool:
    # `is_contiguous` takes a 1x1 kernel for either layout, but a convolution tells them apart.
    return weight.stride() == torch.empty_like(weight[:1], memory_format=layout).stride()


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
