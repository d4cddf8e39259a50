"""A model as a `torch.fx` graph that means what its code means, with one run's shapes.

Plain tracing loses two things: that `a += b` changes `a` under all its names, and that gradients
are off or custom for a stretch. The first is made explicit where it can be; all else is refused.
"""

import operator
import sys
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

_NO_OPS = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_OUT_OF_PLACE: dict[Any, Any] = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
    **{f"{name}_": name for name in ("add", "sub", "mul", "div")},
}


def trace(model: nn.Module, x: Tensor) -> fx.GraphModule:
    """Trace `model`, which must be a private copy: tracing runs its code on stand-ins."""
    root = _Root(model)
    with torch.enable_grad():
        traced = fx.GraphModule(root, _Tracer(x).trace(root))
    with torch.no_grad():
        _Recorder(traced).run(x.clone())
    for node in traced.graph.nodes:
        if node.op == "call_module":
            continue
        if node.target == "view" and not any(isinstance(a, torch.dtype) for a in node.args):
            node.target = "reshape"  # Activations will be channels-last.
        elif node.target in _OUT_OF_PLACE and node.meta["shape"] is not None:
            node.target = _OUT_OF_PLACE[node.target]
        elif node.target is F.dropout and node.kwargs.get("training") is False:
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    return traced


class _Root(nn.Module):
    """Called with the images alone, so that the model's other arguments keep their defaults."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)


def _in_place(function: Any) -> Any:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


class _Proxy(fx.Proxy):
    __iadd__ = _in_place(operator.iadd)
    __isub__ = _in_place(operator.isub)
    __imul__ = _in_place(operator.imul)
    __itruediv__ = _in_place(operator.itruediv)
    __ipow__ = _in_place(operator.ipow)


class _Images(_Proxy):
    """The input. Its rank and channels never change for a trace, so code may branch on them."""

    def __init__(self, node: fx.Node, tracer: "_Tracer", example: Tensor) -> None:
        super().__init__(node, tracer)
        self.ndim, self._channels = example.ndim, example.shape[1]

    def dim(self) -> int:
        return self.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self._channels if d == 1 else self.size(d) for d in range(self.ndim))


class _Tracer(fx.Tracer):
    # Otherwise arithmetic on a buffer is done once, while tracing, and goes stale.
    proxy_buffer_attributes = True

    def __init__(self, example: Tensor) -> None:
        super().__init__()
        self._example = example

    def proxy(self, node: fx.Node) -> fx.Proxy:
        # A custom function's `forward` runs without gradients too.
        if not torch.is_grad_enabled():
            raise TypeError("it uses no_grad or a custom autograd function")
        return (
            _Images(node, self, self._example) if node.op == "placeholder" else _Proxy(node, self)
        )

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if type(m) in _NO_OPS and not m.training and args:
            return args[0]
        if type(m) in _torchvision_normalisers():
            mean, std = (
                torch.as_tensor(values, dtype=torch.float32, device=self._example.device).view(
                    -1, 1, 1
                )
                for values in (m.mean, m.std)
            )
            return (args[0] - mean) / std
        return super().call_module(m, forward, args, kwargs)


def _torchvision_normalisers() -> list[type]:
    """The usual way to put normalisation in a model, which refuses to be traced."""
    loaded = map(sys.modules.get, ("torchvision.transforms", "torchvision.transforms.v2"))
    return [module.Normalize for module in loaded if module is not None]


class _Recorder(fx.Interpreter):
    """Notes each node's shape, and makes the later readers of a changed tensor read the change.

    After that no node sees a write through another name, so nodes may be fused and moved.
    """

    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__(traced, garbage_collect_values=False)
        self.extra_traceback = False
        self._versions: dict[fx.Node, list[int]] = {}

    def run_node(self, node: fx.Node) -> Any:
        inputs = node.all_input_nodes
        if any(self._changed(source) for source in inputs):
            raise TypeError("it changes a tensor in place and reads it through another view")
        value = self.env[node] = super().run_node(node)
        node.meta["shape"] = value.shape if isinstance(value, Tensor) else None
        self._versions[node] = _versions(value)
        for source in inputs:
            if self._changed(source) and self.env[source] is value and source.op != "get_attr":
                source.replace_all_uses_with(node, lambda user: user > node)
            if all(user <= node for user in source.users):
                del self.env[source]
        return value

    def _changed(self, node: fx.Node) -> bool:
        return _versions(self.env[node]) != self._versions[node]


def _versions(value: Any) -> list[int]:
    values = value if isinstance(value, tuple | list) else [value]
    return [item._version for item in values if isinstance(item, Tensor)]
