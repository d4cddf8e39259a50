"""A model as a `torch.fx` graph that means what its code means, with one run's shapes.

Plain tracing loses two things: that `a += b` changes `a` under all its names, and that gradients
are off or custom for a stretch. The first is made explicit where it can be; all else is refused.
It also patches `nn.Module` for all threads, where this tracer changes a private copy.
"""

import operator
import sys
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx._symbolic_trace import _patch_wrapped_functions, _Patcher
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_ONE_AT_A_TIME = threading.Lock()
_NO_OPS = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_OUT_OF_PLACE: dict[Any, Any] = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
    **{f"{name}_": name for name in ("add", "sub", "mul", "div")},
}
# What a tensor's address, which is watched, already decides.
_METADATA = frozenset(
    "shape size dim ndim numel __len__ dtype device is_cuda is_cpu is_floating_point".split()  # noqa: SIM905
)
# What these return is meant for code outside torch, which may crash on a proxy.
_EXPORTS = frozenset(["numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__"])


def trace(model: nn.Module, x: Tensor) -> fx.GraphModule:
    """Trace `model`, which must be a private copy: tracing runs its code on proxies."""
    root = _Root(model)
    with torch.enable_grad():
        traced = fx.GraphModule(root, _Tracer(root, x).graph_of_root())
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
    def __init__(self, root: _Root, example: Tensor) -> None:
        super().__init__()
        self.root, self.graph, self._example = root, fx.Graph(), example
        self.tensor_attrs = {}

    def graph_of_root(self) -> fx.Graph:
        images = self.create_proxy("placeholder", "x", (), {})
        with _ONE_AT_A_TIME, _Patcher() as patcher, ExitStack() as undo:
            # What `torch.fx.wrap` names becomes one node. Given real tensors it runs as ever.
            _patch_wrapped_functions(patcher)
            for name, module in self.root.named_modules():
                # An instance's own attributes come before its class's methods and its parameters.
                for key, value in self._overrides(name, module).items():
                    vars(module)[key] = value
                    undo.callback(vars(module).pop, key)
            with _FollowingTensors(self):
                output = self.root(images)
        self.create_node("output", "output", (self.create_arg(output),), {})
        for node in self.graph.find_nodes(op="get_attr"):
            if not node.users:
                self.graph.erase_node(node)
        return self.graph

    def _overrides(self, name: str, module: nn.Module) -> dict[str, Any]:
        if type(module) in _torchvision_normalisers():
            return {"forward": partial(self._normalise, module)}
        if self.is_leaf_module(module, name):
            return {"forward": partial(self._call_layer, name, module)}
        tensors = {**module._parameters, **module._buffers}
        return {key: self.proxy_of(tensor) for key, tensor in tensors.items() if tensor is not None}

    def proxy_of(self, tensor: Tensor) -> fx.Proxy:
        return self.proxy(self.create_arg(tensor))

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a)
        name = f"tensor_{len(self.graph.nodes)}"
        vars(self.root)[name] = a
        return self.create_node("get_attr", name, (), {})

    def proxy(self, node: fx.Node) -> fx.Proxy:
        # A custom function's `forward` runs without gradients too.
        if not torch.is_grad_enabled():
            raise TypeError("it uses no_grad or a custom autograd function")
        if node.op == "call_method" and node.target in _EXPORTS:
            raise TypeError("it hands a tensor to code outside torch")
        return _Images(node, self, self._example) if self._is_images(node) else _Proxy(node, self)

    def _is_images(self, node: Any) -> bool:
        """Whether it is the input, or the input normalised by one value a channel or for all."""
        if node.target not in (operator.sub, operator.truediv):
            return node.op == "placeholder"
        images, other = node.args
        if not isinstance(images, fx.Node) or getattr(other, "op", None) != "get_attr":
            return False
        rank, channels = self._example.ndim, self._example.shape[1]
        shape = vars(self.root)[other.target].shape
        return len(shape) == rank and shape[1] in (1, channels) and self._is_images(images)

    def _call_layer(self, name: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if type(layer) in _NO_OPS and not layer.training and args:
            return args[0]
        return self.create_proxy("call_module", name, args, kwargs)

    def _normalise(self, layer: Any, x: Any) -> Any:
        mean, std = (
            torch.as_tensor(values, dtype=torch.float32, device=self._example.device).view(-1, 1, 1)
            for values in (layer.mean, layer.std)
        )
        return (x - mean) / std


class _FollowingTensors(TorchFunctionMode):
    """Records arithmetic on any other tensor that the model holds, lest its result go stale."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._constants: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_attribute = kwargs or {}, func.__name__ == "__get__"
        name = func.__self__.__name__ if is_attribute else func.__name__
        leaves = tree_leaves((args, kwargs))
        lasting = any(isinstance(t, Tensor) and id(t) not in self._constants for t in leaves)
        if name in _METADATA or not lasting:
            result = func(*args, **kwargs)
            self._constants.update((id(t), t) for t in tree_leaves(result) if isinstance(t, Tensor))
            return result
        args, kwargs = tree_map_only(Tensor, self._tracer.proxy_of, (args, kwargs))
        if is_attribute:
            return getattr(args[0], name)
        if name in ("__bool__", "__int__", "__float__", "__index__", "item"):
            raise TypeError("it reads the value of a tensor")
        return fx.Proxy.__torch_function__(func, types, args, kwargs)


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
