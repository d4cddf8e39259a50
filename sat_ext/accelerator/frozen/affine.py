"""Finding the per-channel affine steps, such as normalisation, with which a model begins."""

import operator

import torch
from torch import fx

from sat_ext.accelerator.frozen.patterns import calls

_EITHER_SIDE = (
    *(operator.add, operator.sub, operator.mul),
    *(torch.add, torch.sub, torch.mul),
    *("add", "sub", "mul"),
)
_ON_THE_LEFT = (operator.truediv, torch.div, "div", "float", "contiguous", "clone")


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
        if not (constant and _is_affine(node, last)):
            return steps, node
        steps.append(last := node)
    return [], None


def extract(images: fx.Node, steps: list[fx.Node]) -> fx.GraphModule:
    """The part of the graph that leads from the images to the last of `steps`."""
    graph = fx.Graph()
    copies = {images: graph.placeholder("x")}

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    graph.output(copied(steps[-1] if steps else images))
    assert images.graph.owning_module is not None
    return fx.GraphModule(images.graph.owning_module, graph)


def _is_affine(node: fx.Node, x: fx.Node) -> bool:
    if node.args.count(x) != 1 or x in node.kwargs.values() or "rounding_mode" in node.kwargs:
        return False
    return calls(node, *_EITHER_SIDE) or (calls(node, *_ON_THE_LEFT) and node.args[0] is x)


def _reads(node: fx.Node, *attributes: str) -> bool:
    return calls(node, getattr) and node.args[1] in attributes


def _is_metadata(node: fx.Node) -> bool:
    return _reads(node, "shape", "ndim", "dtype", "device") or calls(node, "size", "dim")


def _per_channel(node: fx.Node) -> bool:
    shape = node.meta["shape"]
    return shape is None or shape.numel() == (shape[-3] if len(shape) >= 3 else 1)
