"""Replacing convolution, BatchNorm, residual, ReLU and pooling in a traced model by one layer."""

import operator

from torch import Tensor, fx, nn

from sat_ext.accelerator.frozen.layers import FrozenLayer, FusedConv, NormRelu
from sat_ext.accelerator.frozen.patterns import (
    is_conv,
    is_relu,
    is_residual,
    module_of,
    norm_of,
    only_user,
    pooling_of,
)
from sat_ext.accelerator.frozen.stem import Stem, affine_steps
from sat_ext.accelerator.frozen.trace import trace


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
        steps, reader = affine_steps(self.images)
        convs = [node for node in self.graph.nodes if is_conv(node)]
        fused = [self._fuse(conv, steps if conv is reader else None) for conv in convs]
        self._fuse_norms()
        for node in fused:
            self._take_shortcut_bias(node)
            self._fork(node)

    def _fuse(self, conv: fx.Node, steps: list[fx.Node] | None) -> fx.Node:
        """Fuse `conv` with what alone reads its output. With affine `steps`, it is the stem."""
        module, name = module_of(conv), str(conv.target).removeprefix("model.")
        if steps is None:
            layer, inputs = FusedConv(module, name), conv.all_input_nodes
        else:
            layer, inputs = Stem(module, name, self.images, steps), [self.images]
        chain = [conv]
        if (user := only_user(chain[-1])) and (norm := norm_of(user)):
            layer.steps += norm
            chain.append(user)
        if (user := only_user(chain[-1])) and steps is None and is_residual(user):
            inputs += [node for node in user.all_input_nodes if node is not chain[-1]]
            chain.append(user)
        if (user := only_user(chain[-1])) and is_relu(user):
            layer.epilogue.relu = True
            chain.append(user)
            if (user := only_user(user)) and len(inputs) == 1 and (pool := pooling_of(user)):
                layer.epilogue.pooling, layer.epilogue.ceil_mode = pool
                chain.append(user)
        return self._replace([*(steps or ()), *chain], layer, inputs)

    def _fuse_norms(self) -> None:
        for node in list(self.graph.nodes):
            if (norm := norm_of(node)) and (user := only_user(node)) and is_relu(user):
                self._replace([node, user], NormRelu(norm), node.all_input_nodes[:1])

    def _replace(self, chain: list[fx.Node], layer: FrozenLayer, inputs: list[fx.Node]) -> fx.Node:
        name = f"fused_{chain[-1].name}"
        self.traced.add_submodule(name, layer)
        # It runs as early as its inputs allow, before anything can change them in place.
        with self.graph.inserting_after(max(chain[0], *inputs)):
            fused = self.graph.call_module(name, (self.state, *inputs))
        fused.meta = chain[-1].meta
        chain[-1].replace_all_uses_with(fused)
        for node in reversed(chain):
            if not node.users:  # The model may read the shape of an affine step's result.
                self.graph.erase_node(node)
        return fused

    def _take_shortcut_bias(self, node: fx.Node) -> None:
        """If the residual comes straight from a convolution, add that one's bias here instead."""
        residual = node.args[-1]
        if len(node.args) == 3 and isinstance(residual, fx.Node) and only_user(residual):
            shortcut = module_of(residual)
            linear = type(shortcut) is FusedConv and not shortcut.epilogue.relu
            if linear and len(residual.args) == 2 and residual is not node.args[1]:
                module_of(node).shortcut_steps, shortcut.is_shortcut = shortcut.steps, True

    def _fork(self, node: fx.Node) -> None:
        """Give a ReLU's first reader one output and the others another: see `Epilogue.forks`."""
        users, epilogue = sorted(node.users), module_of(node).epilogue
        if epilogue.relu and epilogue.pooling is None and len(users) > 1:
            epilogue.forks = True
            with self.graph.inserting_after(node):
                first, second = (
                    self.graph.call_function(operator.getitem, (node, i)) for i in (0, 1)
                )
            for user in users:
                user.replace_input_with(node, first if user is users[0] else second)
