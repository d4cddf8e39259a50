"""Telling when a traced or captured model has gone stale."""

import dis
import types
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Code that holds no settings of a user's model, and is too large to read on every call.
_LIBRARIES = frozenset(
    {"builtins", "torch", "torchvision", "timm", "transformers", "numpy", "logging"}
)
# Reaches `self.config.section.value`, and `args.value` in a helper of `forward`.
_DEPTH = 5


def has_hooks(model: nn.Module) -> bool:
    """Whether calling `model` runs code besides its classes' `forward` methods."""
    return any(getattr(torch_module, f"_global{name}") for name in _HOOKS) or any(
        map(_is_hooked, model.modules())
    )


def _is_hooked(module: nn.Module) -> bool:
    state = vars(module)
    return "forward" in state or any(map(state.get, _HOOKS))


@dataclass
class Fingerprint:
    """Everything that a trace or a capture bakes in; not the values of parameters and buffers."""

    marks: list[Any] = field(default_factory=list)
    held: dict[int, Any] = field(default_factory=dict, compare=False)
    """The objects read, by id. While they are held, no other can take their id."""

    @classmethod
    def of(cls, model: nn.Module) -> "Fingerprint":
        self = cls([bool(getattr(torch_module, f"_global{name}")) for name in _HOOKS])
        self._read(model, _DEPTH)
        return self

    def _read(self, value: Any, depth: int) -> None:
        if type(value) in _PLAIN:
            self.marks.append(value)
        elif isinstance(value, Tensor):
            # Tracing computes with a tensor that is no parameter or buffer, and keeps the result.
            self._read_address(value)
            self.marks.append(value.is_inference() or value._version)
        elif isinstance(value, np.ndarray | np.generic):
            self.marks.append(hash(value.tobytes()))
        elif isinstance(value, tuple | list | set | frozenset | dict):
            self.marks.append(len(value))
            for item in _items(value) if depth else ():
                self._read(item, depth - 1)
        else:
            self._read_object(value, depth)

    def _read_object(self, value: Any, depth: int) -> None:
        self.marks.append(id(value))
        if id(value) in self.held:
            return
        self.held[id(value)] = value
        if isinstance(value, nn.Module):
            self._read_module(value)
        elif depth:
            for part in _parts(value):
                self._read(part, depth - 1)

    def _read_module(self, module: nn.Module) -> None:
        state = vars(module)
        self.marks.append(_is_hooked(module))
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            self._read_address(tensor)
        for part in (type(module), *state["_modules"].values()):
            self._read_object(part, _DEPTH)
        for name, value in state.items():
            if name not in _MODULE_INTERNALS:
                self.marks.append(name)
                self._read(value, _DEPTH)

    def _read_address(self, tensor: Tensor | None) -> None:
        self.held[id(tensor)] = tensor
        self.marks.append(id(tensor))
        if tensor is not None and not (nn.parameter.is_lazy(tensor) or tensor.is_sparse):
            self.marks += tensor.data_ptr(), tensor.dtype, tensor.shape


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _parts(value: Any) -> list[Any]:
    """What code that holds `value` can read through it."""
    if isinstance(value, types.ModuleType):
        return []  # `_reads` has picked out the attributes that are used.
    if isinstance(value, type):
        own = [base for base in value.__mro__ if not _is_library(base.__module__)]
        return [item for base in own for name, item in vars(base).items() if name[:2] != "__"]
    if isinstance(value, types.FunctionType):
        return [] if _is_library(value.__module__) else _reads(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    kind = type(value)
    if kind.__module__ == "logging":
        return []
    slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
    return [kind, *getattr(value, "__dict__", {}).values(), *slots]


def _reads(function: types.FunctionType) -> list[Any]:
    """Its defaults, the variables of its closure, and the globals that it names."""
    found: list[Any] = [function.__defaults__, function.__kwdefaults__]
    found += [cell.cell_contents for cell in function.__closure__ or () if _is_set(cell)]
    found += map(function.__globals__.get, _names(function.__code__)[0])
    for value in found:  # It grows, which follows `package.config.VALUE`.
        if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
            named = map(vars(value).get, _names(function.__code__)[1])
            found += [item for item in named if not any(item is seen for seen in found)]
    return found


@lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that it loads, and all names that it uses, with those of its inner functions."""
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    used = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            loaded, used = loaded + _names(inner)[0], used + _names(inner)[1]
    return loaded, used


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()  # An empty cell is compared without a look at the contents.


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
