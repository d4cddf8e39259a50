"""Finding convolution, BatchNorm, residual and ReLU in a traced model, and fusing them."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from sat_ext.runtime.frozen.layers import FusedConv, Norm, Stem
from sat_ext.runtime.frozen.trace import trace

_ADDS = (operator.add, torch.add, "add", "add_")
_RELUS = (F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_")
_SHIFTS = (operator.add, torch.add, "add", operator.sub, torch.sub, "sub")
_PRODUCTS = (operator.mul, torch.mul, "mul")
_ON_THE_LEFT = (operator.truediv, torch.div, "div", "to", "float", "contiguous", "clone")


def freeze(model: nn.Module, x: Tensor) -> fx.GraphModule:
    """Rewrite a private copy of a model, given an example batch. Call it as `(x, Pass)`."""
    traced = trace(model, x)
    _Rewriter(traced).run()
    traced.graph.lint()
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced


class _Rewriter:
    def __init__(self, traced: fx.GraphModule) -> None:
        self.traced, self.graph = traced, traced.graph
        self.images = next(iter(self.graph.nodes))
        with self.graph.inserting_after(self.images):
            self.state = self.graph.placeholder("state")

    def run(self) -> None:
        affine, reader = self._affine_steps()
        fused = [
            self._fuse(node, affine if node is reader else None)
            for node in list(self.graph.nodes)
            if self._is_conv(node)
        ]
        for node in fused:
            self._lend_bias(node)
        for node in fused:
            self._fork(node)

    def _fuse(self, conv: fx.Node, affine: list[fx.Node] | None) -> fx.Node:
        """Replace `conv`, and whatever of norm, add and ReLU follow it alone, by one layer."""
        module = self._module(conv)
        if affine is None:
            layer, inputs = FusedConv(module), [conv.args[0]]
        else:
            layer, inputs = Stem(module, self._extract(affine)), [self.images]
        chain = [conv]
        if (user := _only_user(chain[-1])) and (norm := self._norm(user)):
            layer.norm = norm
            chain.append(user)
        if (user := _only_user(chain[-1])) and affine is None and self._is_residual(user):
            inputs += [node for node in user.args if node is not chain[-1]]
            chain.append(user)
        if (user := _only_user(chain[-1])) and self._is_relu(user):
            layer.relu = True
            chain.append(user)

        name = f"fused_{conv.name}"
        self.traced.add_submodule(name, layer)
        # As early as its inputs allow, before anything can change them in place.
        with self.graph.inserting_before(chain[-1] if len(inputs) == 2 else conv):
            fused = self.graph.call_module(name, (self.state, *inputs))
        fused.meta = chain[-1].meta
        chain[-1].replace_all_uses_with(fused)
        for node in reversed([*(affine or ()), *chain]):
            if not node.users:
                self.graph.erase_node(node)
        return fused

    def _lend_bias(self, node: fx.Node) -> None:
        residual = node.args[2] if len(node.args) == 3 else None
        shortcut = self._module(residual)
        if isinstance(residual, fx.Node) and type(shortcut) is FusedConv:
            linear = not shortcut.relu and len(residual.args) == 2
            if linear and _only_user(residual):
                self._module(node).shortcut, shortcut.is_shortcut = shortcut, True

    def _fork(self, node: fx.Node) -> None:
        users = sorted(node.users)
        if self._module(node).relu and len(users) > 1:
            self._module(node).forks = True
            with self.graph.inserting_after(node):
                first, second = (
                    self.graph.call_function(operator.getitem, (node, i)) for i in (0, 1)
                )
            for user in users:
                user.replace_input_with(node, first if user is users[0] else second)

    def _affine_steps(self) -> tuple[list[fx.Node], fx.Node | None]:
        """The per-channel affine steps that the images go through, and what alone reads them."""
        carrying = {self.images}
        for node in self.graph.nodes:
            if not _is_metadata(node) and carrying.intersection(node.all_input_nodes):
                carrying.add(node)
        steps, last = [], self.images
        while len(readers := [user for user in last.users if user in carrying]) == 1:
            (node,) = readers
            others = [other for other in node.all_input_nodes if other is not last]
            first = node.args[:1] == (last,)
            affine = node.target in _SHIFTS + _PRODUCTS or (node.target in _ON_THE_LEFT and first)
            once = node.args.count(last) == 1 and "rounding_mode" not in node.kwargs
            constant = all(other not in carrying and _per_channel(other) for other in others)
            if node.op == "call_module" or not (affine and once and constant):
                return steps, node
            steps.append(last := node)
        return [], None

    def _extract(self, steps: list[fx.Node]) -> fx.GraphModule:
        """The part of the graph that leads from the images to the last of `steps`."""
        graph = fx.Graph()
        copies = {self.images: graph.placeholder("x")}

        def copied(node: fx.Node) -> fx.Node:
            if node not in copies:
                for argument in node.all_input_nodes:
                    copied(argument)
                copies[node] = graph.node_copy(node, copies.__getitem__)
            return copies[node]

        graph.output(copied(steps[-1] if steps else self.images))
        return fx.GraphModule(self.traced, graph)

    def _module(self, node: Any) -> Any:
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return self.traced.get_submodule(node.target) if is_call else None

    def _is_conv(self, node: fx.Node) -> bool:
        conv = self._module(node)
        return (
            type(conv) is nn.Conv2d
            and conv.padding_mode == "zeros"
            and not isinstance(conv.padding, str)
            and len(node.args) == 1
            and len(node.meta["shape"]) == 4
        )

    def _is_relu(self, node: fx.Node) -> bool:
        if node.op == "call_module":
            return type(self._module(node)) is nn.ReLU
        return node.target in _RELUS

    def _is_residual(self, node: fx.Node) -> bool:
        """A sum of two different tensors, neither of which is broadcast."""
        operands = node.all_input_nodes
        return (
            node.op != "call_module"
            and node.target in _ADDS
            and not node.kwargs
            and len(operands) == 2
            and all(operand.meta["shape"] == node.meta["shape"] for operand in operands)
        )

    def _norm(self, node: fx.Node) -> Norm | None:
        module = self._module(node)
        if type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm):
            if module.training or module.running_mean is None:
                return None
            return Norm(
                module.running_mean, module.running_var, module.weight, module.bias, module.eps
            )
        if node.target is not F.batch_norm:
            return None
        call = inspect.signature(F.batch_norm).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        _, *tensors, training, _, eps = call.arguments.values()
        if training or any(t is not None and t.op != "get_attr" for t in tensors):
            return None
        mean, variance, weight, bias = (
            t and operator.attrgetter(t.target)(self.traced) for t in tensors
        )
        return Norm(mean, variance, weight, bias, eps)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_metadata(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.op == "call_method" and node.target in ("size", "dim")


def _per_channel(node: fx.Node) -> bool:
    shape = node.meta["shape"]
    return shape is None or shape.numel() == (shape[-3] if len(shape) >= 3 else 1)
