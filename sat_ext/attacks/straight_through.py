"""Gradients through steps that have none: rounding, integer casts and quantised layers.

The model computes exactly what it always does. Only the gradient is that of a smooth stand-in for
each such step, as in BPDA (Athalye et al. 2018).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from sat_ext.runtime.model import evaluating, own_input


def _same(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


def _divide(a: Any, b: Any, **_: Any) -> Tensor:
    return a / b


def _conv(x: Tensor, packed: Any, *_: Any) -> Tensor:
    weight, bias = packed.unpack()
    geometry = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
    return F.conv2d(x, weight.dequantize(), bias, *geometry)


def _linear(x: Tensor, packed: Any, *_: Any, **__: Any) -> Tensor:
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    return F.linear(x, weight.dequantize(), bias)


_ROUNDINGS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys("round floor ceil trunc fix quantize_per_tensor".split(), _same),  # noqa: SIM905
    **dict.fromkeys(("floordiv", "ifloordiv", "floor_divide"), _divide),
    **dict.fromkeys(("mod", "imod", "remainder", "fmod"), lambda x, *_: x * 0),
}
_CASTS = frozenset("to to_copy type type_as byte char short int long".split())  # noqa: SIM905
# What cannot simply be repeated on the floating-point twin of an integer or quantised tensor.
_ON_TWINS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("and", "iand", "or", "ior", "bitwise_and", "bitwise_or", "dequantize"), _same),
    **dict.fromkeys(("rshift", "irshift", "bitwise_right_shift"), lambda x, bits: x / 2**bits),
    **dict.fromkeys(("lshift", "ilshift", "bitwise_left_shift"), lambda x, bits: x * 2**bits),
}
_QUANTISED: dict[str, Callable[..., Tensor]] = {
    "conv2d": _conv,
    "linear": _linear,
    "linear_dynamic": _linear,
    "add": lambda a, b, *_, **__: a + b,
    "mul": lambda a, b, *_, **__: a * b,
    "cat": lambda tensors, dim, **_: torch.cat(tensors, dim),
    "hardswish": lambda x, *_: F.hardswish(x),
    "relu6": lambda x, *_: F.relu6(x),
}


class StraightThrough(nn.Module):
    """`model`, with gradients that pass through its rounding steps."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        if not isinstance(x, Tensor):
            raise TypeError("a trace would lose the gradients through its rounding")
        with _Passing():
            return self.model(x)


def rounds(model: nn.Module, x: Tensor) -> bool:
    """Whether `model` rounds anything that depends on the images."""
    devices = [x.device] * (not x.is_cpu)  # A random model must not move the user's seed.
    forked = torch.random.fork_rng(devices, device_type=x.device.type)
    with evaluating(model, x.device), torch.enable_grad(), forked:
        images = own_input(model, x.detach().clone().requires_grad_())
        try:
            with _Passing() as mode:
                model(images)
        except Exception:  # Code outside torch may raise anything on a tensor with a gradient.
            return False
    return mode.passed


class _Passing(TorchFunctionMode):
    """An integer or quantised tensor cannot carry a gradient, so a floating-point twin does."""

    def __init__(self) -> None:
        super().__init__()
        self.passed = False
        self._twins = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        smooth = self._stand_in(func, args, kwargs) if torch.is_grad_enabled() else None
        if smooth is None:
            return func(*args, **kwargs)
        # Copies, since either function may work in place.
        twins, named = tree_map_only(Tensor, lambda t: self._twin(t).clone(), (args, kwargs))
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype == torch.bool:
            return result
        try:
            path = smooth(*twins, **named)
        except (RuntimeError, TypeError, IndexError):  # As when the integers are indices.
            return result
        if not (path.requires_grad and path.shape == result.shape):
            return result
        self.passed = True
        exact = result.dequantize() if result.is_quantized else result.detach()
        twin = exact + (path - path.detach())
        if not result.is_floating_point():
            self._twins[result] = twin
            return result
        return result.copy_(twin) if args and result is args[0] else twin.to(result.dtype)

    def _twin(self, tensor: Tensor) -> Tensor:
        return self._twins.get(tensor, tensor)

    def _stand_in(self, func: Any, args: Any, kwargs: Any) -> Callable[..., Tensor] | None:
        """The function whose gradient this call gets, if that is not its own."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(self._twin(tensor).requires_grad for tensor in tensors):
            return None
        # A method, a function and an operator of an exported model all come to one name.
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if str(func).startswith("quantized."):
            layer = _QUANTISED.get(name.replace("_relu", ""))
            if layer is None or "_relu" not in name:
                return layer
            return lambda *args, **kwargs: layer(*args, **kwargs).relu()
        if kwargs.get("rounding_mode"):
            return _divide
        if name in _ROUNDINGS:
            return _ROUNDINGS[name]
        if name in _CASTS:
            return _same if args[0] in self._twins or _is_whole(func, args, kwargs) else None
        return _ON_TWINS.get(name, func) if any(t in self._twins for t in tensors) else None


def _is_whole(cast: Any, args: Any, kwargs: Any) -> bool:
    result = cast(*args, **kwargs)
    return isinstance(result, Tensor) and not result.is_floating_point()
