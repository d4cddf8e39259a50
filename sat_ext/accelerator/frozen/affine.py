"""Finding the per-channel affine steps, such as normalisation, with which a model begins."""

import operator
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from sat_ext.accelerator.frozen.patterns import calls

_ARITHMETIC: dict[Any, str] = {
    **{target: op for op in ("add", "sub", "mul", "div") for target in (op, getattr(torch, op))},
    **{operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div"},
}


def affine_steps(images: fx.Node) -> tuple[list[fx.Node], fx.Node | None]:
    """The steps that the images go through, and the one node that reads the result, if one does."""
    varying = {images}  # With the images' values or their size.
    for node in images.graph.nodes:
        if not _reads(node, "dtype", "device") and varying.intersection(node.all_input_nodes):
            varying.add(node)
    steps: list[fx.Node] = []
    last = images
    while len(readers := [user for user in last.users if not _is_metadata(user)]) == 1:
        (node,) = readers
        others = [other for other in node.all_input_nodes if other is not last]
        constant = all(other not in varying and _per_channel(other) for other in others)
        if not (constant and _operations(node, last) is not None):
            return steps, node
        steps.append(last := node)
    return [], None


def extract(images: fx.Node, steps: list[fx.Node]) -> fx.GraphModule:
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
