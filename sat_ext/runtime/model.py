"""Calling a user's model, and leaving it as it was."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_TURNS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP, `DataParallel` and `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrap(inner)


def is_quantised(model: nn.Module) -> bool:
    """Whether it has torch's 8-bit layers, which run on a CPU only and cannot learn."""
    return any(hasattr(module, "_packed_params") for module in model.modules())


def placement(model: nn.Module, x: Tensor) -> tuple[torch.device, torch.dtype]:
    """Where the model takes its input, and in which dtype: as `x`, if it has no weights."""
    tensors = chain(model.parameters(), model.buffers())
    first = next((tensor for tensor in tensors if tensor.is_floating_point()), x)
    return first.device, first.dtype


def device_of(model: nn.Module, data: object) -> torch.device:
    """Where to put `data` for the model. A model without weights runs where its data is."""
    first = data[0] if isinstance(data, tuple | list) and data else data
    return placement(model, first if isinstance(first, Tensor) else torch.empty(0))[0]


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode, clear of the caller's autocast and inference mode, and without gradients.

    Threads take turns, since each would otherwise switch the mode back under the other.
    """
    with (
        _TURNS.setdefault(model, threading.RLock()),
        _eval_mode(model),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    """Flags are set directly, which is far quicker, and which an exported model allows too."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:  # It grows while it is read, in a third of the time of `modules()`.
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    training = [module for module in modules if getattr(module, "training", False)]
    custom = [(m, m.training) for m in modules if type(m).train is not nn.Module.train]
    try:
        if type(model).eval is not nn.Module.eval:
            model.eval()
        _set_mode(training, False)
        for module, _ in custom:
            module.train(False)
        yield
    finally:
        if custom:
            for module, mode in custom:
                module.train(mode)
            _set_mode(modules, False)
        _set_mode(training, True)


def _set_mode(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        if "training" in (state := vars(module)):
            state["training"] = training
        elif hasattr(module, "training"):  # TorchScript keeps it elsewhere, or not at all.
            module.training = training


def own_input(model: nn.Module, x: Tensor) -> Tensor:
    """A plain copy for the model, since some normalise in place and some `view` activations."""
    return x.to(*placement(model, x), copy=True, memory_format=torch.contiguous_format)


def infer(model: nn.Module, x: Tensor, read: Callable[[Any], Any]) -> Any:
    """`read` of the output of the user's own model, in eval mode and in its own precision."""
    with evaluating(model, placement(model, x)[0]):
        return read(model(own_input(model, x)))


def rows_of(outputs: Any, rows: slice | Tensor) -> Any:
    """Some images' part of a tensor, or of each tensor in a model's tuple or dict of outputs."""
    return tree_map_only(Tensor, lambda tensor: tensor[rows] if tensor.ndim else tensor, outputs)


def flops(model: nn.Module, x: Tensor) -> int:
    """The arithmetic of the convolutions and matrix products in a forward pass."""
    from torch.utils.flop_counter import FlopCounterMode

    # Without gradients the counter fails on a view of a weight, and misses fused attention.
    with (
        evaluating(model, x.device),
        torch.enable_grad(),
        FlopCounterMode(display=False) as counter,
    ):
        model(own_input(model, x))
    return counter.get_total_flops()
