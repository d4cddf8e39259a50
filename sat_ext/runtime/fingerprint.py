"""Telling when a traced or captured model has gone stale."""

import types
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Reaches `module.config.section.value` and `forward`'s global `args.value`, not all of the program.
_DEPTH = 4


def has_hooks(model: nn.Module) -> bool:
    """Whether calling `model` runs code besides its classes' `forward` methods."""
    return any(getattr(torch_module, f"_global{name}") for name in _HOOKS) or any(
        "forward" in vars(module) or any(vars(module)[name] for name in _HOOKS)
        for module in model.modules()
    )


def fingerprint(model: nn.Module) -> list[Any]:
    """Everything that a trace or a capture bakes in; not the values of parameters and buffers."""
    seen: set[int] = set()
    marks: list[Any] = [has_hooks(model)]
    for module in model.modules():
        state = vars(module)
        marks += id(module), _describe(type(module), _DEPTH, seen), list(map(id, module.children()))
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            marks.append(None if tensor is None else _address(tensor))
        for name, value in state.items():
            if name not in _MODULE_INTERNALS:
                marks += name, value if type(value) in _PLAIN else _describe(value, _DEPTH, seen)
    return marks


def _address(tensor: Tensor) -> Hashable:
    if nn.parameter.is_lazy(tensor) or tensor.is_sparse:
        return id(tensor)
    return id(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape


def _describe(value: Any, depth: int, seen: set[int]) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        # Tracing computes with a tensor that is no parameter or buffer, and keeps the result.
        return _address(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray | np.generic):
        return hash(value.tobytes())
    if depth == 0 or isinstance(value, nn.Module | types.ModuleType):
        return id(value)
    if isinstance(value, tuple | list | set | frozenset):
        return [
            item if type(item) in _PLAIN else _describe(item, depth - 1, seen) for item in value
        ]
    if isinstance(value, dict):
        return {key: _describe(item, depth - 1, seen) for key, item in value.items()}
    if id(value) in seen:
        return id(value)
    seen.add(id(value))
    return id(value), [_describe(part, depth - 1, seen) for part in _parts(value)]


def _parts(value: Any) -> list[Any]:
    """What code that holds `value` can read through it."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return [
            member
            for base in value.__mro__
            if not base.__module__.startswith(("torch.", "builtins"))
            for name, member in vars(base).items()
            if not name.startswith("__")
        ]
    if isinstance(value, types.FunctionType):
        if (value.__module__ or "").startswith("torch."):
            return []
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return named + [cell.cell_contents for cell in value.__closure__ or ()]
    return list(getattr(value, "__dict__", {}).values())
