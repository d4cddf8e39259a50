"""Telling when a trace or a CUDA graph can take the place of a model's Python.

Both skip the Python, so they are right only while it would do again what it did, and that was
nothing but tensor operations. This follows if a run called nothing outside and left all that it
can read as it was, and all that is still the same.
"""

import dis
import operator
import pickle
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sat_ext.accelerator import effects
from sat_ext.accelerator.effects import MODEL_LIBRARIES, TRUSTED, package_of
from sat_ext.runtime.randomness import random_state

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GENERATORS = (Iterator, np.random.Generator, np.random.RandomState, torch.Generator)
# Comparing more than this at every call would take longer than the model's Python does.
_MOST_VALUES, _MOST_BYTES = 200_000, 16 << 20
_FLAGS = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class Fingerprint:
    """All that the Python of `roots` can read, except the values of parameters and buffers.

    Finding it is slow and done once. `holds` then only looks at the places that were found.
    """

    def __init__(self, *roots: object) -> None:
        self.obstacle: str | None = None
        """Why the Python has to run at every call, if that is known."""
        self._containers: list[Collection[Any] | _Entries] = []
        self._probes: list[Callable[[], Any]] = [_torch_settings]
        self._tensors: list[Tensor] = []
        self._seen: dict[int, object] = {}
        self._read_code: set[types.CodeType] = set()
        self._unread_code: set[types.CodeType] = set()
        self._names: set[str] = set()
        self._namespaces: list[tuple[types.ModuleType, set[str]]] = []
        self._queue = deque(roots)
        self._hooks(*(getattr(torch_module, f"_global{name}") for name in _HOOKS))
        self._containers += _global_optimizer_pre_hooks, _global_optimizer_post_hooks
        while self._queue:
            value = self._queue.popleft()
            try:
                self._visit(value)
            except Exception:  # Any object may refuse to be read, in its own way.
                self._refuse(f"the model holds a {type(value).__name__} that cannot be watched")
            if not self._queue:
                self._visit_namespaces()
        self._items, self._values = self._current_items(), self._current_values()

    def holds(self) -> bool:
        """Whether everything is still as it was."""
        if self._current_values() != self._values:
            return False
        items = self._current_items()
        return all(map(operator.is_, items, self._items)) or all(map(_same, items, self._items))

    @property
    def has_training_hooks(self) -> bool:
        """Whether hooks run for the gradients of the weights, or for an optimiser's step."""
        hooked = any(any(_FLAGS(tensor)[1:]) for tensor in self._tensors)
        return hooked or bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)

    @contextmanager
    def testing(self) -> Iterator[None]:
        """Set `obstacle` unless the run inside has no effect besides its tensor operations.

        A first run may fail by filling a cache or by reaching new code, so give it a second.
        """
        # A trace or a CUDA graph would draw the host's random numbers only once.
        draws = random_state(torch.device("cpu"))
        with effects.observing() as calls:
            yield
        outside = [(code, name) for code, name in calls.items() if code in self._read_code]
        if random_state(torch.device("cpu")) != draws:
            self._refuse("the model draws random numbers")
        elif outside:
            self._refuse(f"{outside[0][0].co_qualname} calls {outside[0][1]}")
        elif not self.holds():
            self._refuse("the model changes itself when it runs")
        elif any(code in effects.RAN for code in self._unread_code):
            self._refuse("the model runs other code each time")

    def _current_items(self) -> list[Any]:
        return list(chain.from_iterable(self._containers))

    def _current_values(self) -> list[Any]:
        return [
            list(map(len, self._containers)),
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(Tensor.numel, self._tensors)),
            list(map(_FLAGS, self._tensors)),
            [probe() for probe in self._probes],
        ]

    def _refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _visit(self, value: Any) -> None:
        if type(value) in _PLAIN or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._visit_tensor(value)
            # A number on the host becomes part of the kernel launch that it is passed to.
            on_host = value.is_cpu and value.ndim == 0 and not value.is_sparse
            self._probe(partial(_contents if on_host else _version, value))
        elif isinstance(value, np.ndarray):
            self._probe(partial(_digest, value))
        elif isinstance(value, tuple | list | set | frozenset | deque):
            self._watch(value)
        elif isinstance(value, dict):
            self._watch(value)
            self._watch(value.values())
        elif isinstance(value, types.ModuleType):
            if package_of(value.__name__) not in TRUSTED:
                self._namespaces.append((value, set()))
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, _GENERATORS):
            self._probe(partial(_state_of, value))
        else:
            self._visit_object(value)

    def _probe(self, read: Callable[[], Any]) -> None:
        read()  # If it fails, it does so now and not at every call.
        self._probes.append(read)

    def _watch(self, container: "Collection[Any] | _Entries") -> None:
        if len(container) + len(self._seen) > _MOST_VALUES:
            raise OverflowError("too many values")
        self._containers.append(container)
        self._queue.extend(container)

    def _watch_names(self, namespace: Any, names: Collection[str], library: bool = False) -> None:
        if library:
            self._queue += (
                f for f in map(namespace.get, names) if isinstance(f, types.FunctionType)
            )
            # Its flags and the functions in use, but not its caches and registries.
            names = [name for name in names if _is_setting(namespace.get(name))]
        if names:
            self._watch(_Entries(namespace, list(names)))

    def _hooks(self, *registries: Collection[Any]) -> None:
        self._containers += registries
        if any(registries):
            self._refuse("the model has hooks")

    def _visit_tensor(self, tensor: Tensor) -> None:
        self._seen[id(tensor)] = tensor
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided:
            tensor.data_ptr()  # Some subclasses have no address.
            self._tensors.append(tensor)
            self._containers += (hooks for hooks in _FLAGS(tensor)[1:] if hooks is not None)

    def _visit_object(self, value: Any) -> None:
        kind, state = type(value), getattr(value, "__dict__", {})
        if kind.__module__.startswith(("logging", "contextlib", __package__)):
            return
        if isinstance(value, torch.jit.ScriptModule):
            return self._refuse("the model is compiled with TorchScript")
        self._queue += kind, *_wrapped(value)
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        if slots:
            self._watch(_Entries(value, [n for n in slots if n[:2] != "__"], getattr))
        if package_of(kind.__module__) == "sat_ext" and ".models." not in kind.__module__:
            # A criterion keeps counts and its last output for the user, and never reads them.
            names = [
                name for name, item in state.items() if not isinstance(item, Tensor | int | None)
            ]
            self._watch_names(state, [name for name in names if name not in _MODULE_INTERNALS])
        elif isinstance(value, nn.Module):
            self._containers.append(state.values())
            self._queue += (item for name, item in state.items() if name not in _MODULE_INTERNALS)
        elif hasattr(value, "__dict__"):
            self._watch(state.values())
        if isinstance(value, nn.Module):
            self._visit_module(state)

    def _visit_module(self, state: dict[str, Any]) -> None:
        self._hooks(*(state[name] for name in _HOOKS))
        if "forward" in state:
            self._refuse("the model has hooks")
        self._watch(state["_modules"].values())
        for tensors in (state["_parameters"].values(), state["_buffers"].values()):
            self._containers.append(tensors)
            for tensor in tensors:
                if tensor is not None:
                    self._visit_tensor(tensor)

    def _visit_class(self, kind: type) -> None:
        self._queue += kind.__bases__
        package, members = package_of(kind.__module__), vars(kind)
        if package in TRUSTED:
            self._watch_names(members, {"forward"} & members.keys())
            return
        # Python adds some entries with two underscores when an object is first copied or read.
        names = [name for name, item in members.items() if name[:2] != "__" or callable(item)]
        self._watch_names(members, names, package in MODEL_LIBRARIES)
        if package not in MODEL_LIBRARIES:
            self._probes.append(lambda: len(members.keys() - {"__slotnames__", "__annotations__"}))

    def _visit_function(self, function: types.FunctionType) -> None:
        """Code that has not run cannot matter before something else has changed."""
        code, package = function.__code__, package_of(function.__globals__.get("__name__"))
        cells = function.__closure__ or ()
        if package in TRUSTED:  # It may be a decorator's wrapper around the user's function.
            self._queue += (inner for inner in map(_inside, cells) if callable(inner))
        elif code not in effects.RAN:
            self._unread_code.add(code)
        else:
            codes, used, imported, names = _scan(code)
            library = package in MODEL_LIBRARIES
            self._read_code.update(() if library else codes)
            self._names |= names
            self._watch_names(function.__globals__, used, library)
            self._watch(_Entries(None, list(cells), lambda _, cell, __: _inside(cell)))
            self._watch(vars(function).values())
            self._queue += function.__defaults__, function.__kwdefaults__
            self._queue += map(sys.modules.get, imported)

    def _visit_namespaces(self) -> None:
        """Of each Python module that was reached, the variables that any code names."""
        for module, done in self._namespaces:
            names = (self._names & vars(module).keys()) - done
            done |= names
            self._watch_names(vars(module), names, package_of(module.__name__) in MODEL_LIBRARIES)


class _Entries:
    """A live view of some entries of a namespace, with None for a missing one."""

    def __init__(self, owner: Any, keys: list[Any], get: Callable[..., Any] | None = None) -> None:
        self._keys, self._get = keys, owner.get if get is None else lambda k: get(owner, k, None)

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _same(new: Any, old: Any) -> bool:
    """Assigning an equal value, as in `self.size = x.shape`, is no change."""
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, tuple | list):
        return len(new) == len(old) and all(map(_same, new, old))
    return (type(new) in _PLAIN or isinstance(new, np.generic)) and bool(new == old)


def _is_setting(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return value.__code__ in effects.RAN
    return type(value) in _PLAIN or isinstance(value, types.ModuleType)


def _wrapped(value: Any) -> list[Any]:
    """What an object holds outside its attributes."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return [value()] if type(value) is weakref.ref else []


@lru_cache(maxsize=1024)
def _scan(code: types.CodeType) -> tuple[set[Any], ...]:
    """With its inner functions: their code, their globals, their imports and all their names."""
    steps = list(dis.get_instructions(code))
    found: tuple[set[Any], ...] = (
        {code},
        {step.argval for step in steps if step.opname.endswith("_GLOBAL")},
        {step.argval for step in steps if step.opname == "IMPORT_NAME"},
        {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))},
    )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for own, more in zip(found, _scan(inner), strict=True):
                own.update(more)
    return found


def _inside(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _contents(number: Tensor) -> str:
    return repr(number.item())  # As text, a NaN equals itself.


def _digest(array: np.ndarray) -> int:
    if array.nbytes > _MOST_BYTES:
        raise OverflowError("too many bytes")
    return hash(array.tobytes())


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


def _torch_settings() -> tuple[Any, ...]:
    """The switches that decide which kernels a graph holds."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    precisions = (level.fp32_precision for level in (cuda.matmul, cudnn.conv))  # type: ignore[attr-defined]
    exact = torch.are_deterministic_algorithms_enabled(), cudnn.deterministic
    return *precisions, *exact, cudnn.enabled, torch.get_default_dtype()
