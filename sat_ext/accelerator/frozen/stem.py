"""A model's stem: its first convolution, and the per-channel affine steps that lead to it."""

import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn

from sat_ext import ops
from sat_ext.accelerator.frozen.layers import Convolve, FusedConv, Pass
from sat_ext.accelerator.frozen.patterns import calls
from sat_ext.ops.fold import Fold, Step

_ARITHMETIC: dict[Any, str] = {
    **{target: op for op in ("add", "sub", "mul", "div") for target in (op, getattr(torch, op))},
    **{operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div"},
}


class Stem(FusedConv):
    """The only convolution that reads the images, after steps such as normalisation.

    All of that is linear, so a heap's gradients are summed before its backward pass, not after.
    That pass ends in three channels, which libraries run poorly; it shrinks by the heap's size.
    """

    def __init__(self, conv: nn.Conv2d, name: str, images: fx.Node, steps: list[fx.Node]) -> None:
        super().__init__(conv, name)
        self.operations = _extract_operations(images, steps)
        self.ones = self.weight.new_ones(conv.in_channels)

    def folds(self) -> list[Fold]:
        steps = [Step("add")]  # Adding zero makes sure of a shift, even without other steps.
        for op, operand in self.operations(self.ones.view(1, -1, 1, 1)):
            # PyTorch lets a 0-d tensor on the CPU stand for a number on any device.
            if isinstance(operand, Tensor) and operand.device == self.ones.device:
                steps.append(Step(op, operand.float().reshape(-1)))
            else:
                steps.append(Step(op, number=float(operand)))
        return [*super().folds(), Fold(self.ones, torch.float32, steps)]

    def hold(self, *tensors: Any) -> None:
        super().hold(*tensors[:2])
        self.scale, self.shift = (tensor.view(-1, 1, 1) for tensor in tensors[2:])

    def forward(self, state: Pass, x: Tensor, residual: Tensor | None = None) -> Any:
        # The steps are not folded into the weights: the mean would leak into the zero padding,
        # and centring before rounding keeps more of each pixel.
        images = torch.empty_like(x, dtype=self.dtype, memory_format=torch.channels_last)
        torch.addcmul(self.shift, x.detach(), self.scale, out=images)
        return Convolve.apply(self, self.epilogue, state, state.source, None, images)

    def input_gradient(self, grad: Tensor, size: Sequence[int], state: Pass) -> Tensor:
        scale = self.scale
        if state.group > 1:
            grad = ops.heap_sum(grad, state.group, skip_nonfinite=True)
            if self.dtype == torch.float16:  # The sum could overflow, but the mean cannot.
                grad, scale = grad / state.group, scale * state.group
        grad = super().input_gradient(self.cast(grad), size, state)
        return torch.mul(grad, scale, out=torch.empty_like(state.source))


def affine_steps(images: fx.Node) -> tuple[list[fx.Node], fx.Node | None]:
    """The steps that the images go through, and the one node that reads the result, if one does."""
    varying = {images}  # These depend on the images' values or size.
    for node in images.graph.nodes:
        if not _reads(node, "dtype", "device") and varying.intersection(node.all_input_nodes):
            varying.add(node)
    steps: list[fx.Node] = []
    last = images
    while len(readers := [user for user in last.users if not _is_metadata(user)]) == 1:
        (node,) = readers
        others = [other for other in node.all_input_nodes if other is not last]
        constant = all(other not in varying and _per_channel(other) for other in others)
        if not constant or _operations(node, last) is None:
            return steps, node
        steps.append(last := node)
    return [], None


def _extract_operations(images: fx.Node, steps: list[fx.Node]) -> fx.GraphModule:
    """A module that returns what `steps` do to the images, as pairs such as `("sub", mean)`.

    It reads the operands as they are now. Of its input it reads only the dtype and the device.
    """
    graph = fx.Graph()
    copies = dict.fromkeys([images, *steps], graph.placeholder("x"))

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    pairs = [pair for x, node in pairwise([images, *steps]) for pair in _operations(node, x) or ()]
    graph.output(fx.map_arg(pairs, copied))
    assert images.graph.owning_module is not None
    return fx.GraphModule(images.graph.owning_module, graph)


def _operations(node: fx.Node, x: fx.Node) -> list[tuple[str, Any]] | None:
    """What `node` does to `x`, as pairs of an op and its operand, or None if it is not affine."""
    if node.args.count(x) != 1 or node.meta["shape"] != x.meta["shape"]:
        return None
    if calls(node, "float", "contiguous", "clone"):
        return []
    if not calls(node, *_ARITHMETIC) or node.kwargs or len(node.args) != 2:
        return None
    op, (left, right) = _ARITHMETIC[node.target], node.args
    if left is x:
        return [(op, right)]
    return {"sub": [("mul", -1), ("add", left)], "div": None}.get(op, [(op, left)])


def _reads(node: fx.Node, *attributes: str) -> bool:
    return calls(node, getattr) and node.args[1] in attributes


def _is_metadata(node: fx.Node) -> bool:
    return _reads(node, "shape", "ndim", "dtype", "device") or calls(node, "size", "dim")


def _per_channel(node: fx.Node) -> bool:
    shape = node.meta["shape"]
    return shape is None or shape.numel() == (shape[-3] if len(shape) >= 3 else 1)
