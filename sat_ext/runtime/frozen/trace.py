"""A model as a `torch.fx` graph from images to logits, with the shapes of one example run."""

import sys
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from sat_ext.runtime.model import logits_of

_NO_OPS = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class _Root(nn.Module):
    """Called with the images alone, so that the model's other arguments keep their defaults."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)


class _Tracer(fx.Tracer):
    # Otherwise arithmetic on a buffer is done once, while tracing, and goes stale.
    proxy_buffer_attributes = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if type(m) in _NO_OPS and not m.training:
            return args[0]
        if type(m) in _torchvision_normalisers():
            mean, std = (
                torch.as_tensor(values, dtype=torch.float32, device=self._device).view(-1, 1, 1)
                for values in (m.mean, m.std)
            )
            return (args[0] - mean) / std
        return super().call_module(m, forward, args, kwargs)


def _torchvision_normalisers() -> list[type]:
    """The usual way to put normalisation in a model, which refuses to be traced."""
    loaded = map(sys.modules.get, ("torchvision.transforms", "torchvision.transforms.v2"))
    return [module.Normalize for module in loaded if module is not None]


class _Recorder(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        node.meta["shape"] = value.shape if isinstance(value, Tensor) else None
        return value


def trace(model: nn.Module, x: Tensor) -> fx.GraphModule:
    """Trace `model`, which must be a private copy: tracing runs its code on stand-ins."""
    root = _Root(model)
    traced = fx.GraphModule(root, _Tracer(x.device).trace(root))
    for node in traced.graph.nodes:
        if node.op == "call_method" and node.target == "view" and not _is_cast(node):
            node.target = "reshape"  # Activations will be channels-last.
        elif node.target is F.dropout and node.kwargs.get("training") is False:
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    traced.recompile()
    logits_of(_Recorder(traced).run(x.clone()))
    return traced


def _is_cast(view: fx.Node) -> bool:
    return any(isinstance(argument, torch.dtype) for argument in view.args)
