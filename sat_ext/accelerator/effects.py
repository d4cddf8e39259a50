"""Watching a model's Python run, to learn which functions ran and whether they reached outside."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any
from weakref import WeakSet

import torch

TRUSTED = sys.stdlib_module_names | {"torch", "numpy", "sat_ext"}
"""Packages whose own variables hold no settings of a model."""
MODEL_LIBRARIES = frozenset({"torchvision", "timm", "transformers"})
"""Packages whose settings are watched, and whose calls are taken to do nothing but compute."""
RAN: WeakSet[CodeType] = WeakSet()
"""The functions of any other than the trusted packages that have been seen to run."""

_ONLY_COMPUTE = frozenset(
    """torch numpy sat_ext abc builtins cmath collections collections_abc contextlib copy copyreg
    dataclasses enum functools inspect itertools math numbers operator re sre types typing warnings
    weakref""".split()  # noqa: SIM905
)
_EXCEPT = frozenset(
    "print open input eval exec globals register_hook load loadtxt fromfile save".split()  # noqa: SIM905
)


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


@contextmanager
def observing() -> Iterator[dict[CodeType, str]]:
    """For each function that calls anything not known only to compute, the name of that."""
    calls: dict[CodeType, str] = {}

    def note(frame: FrameType, event: str, callee: Any) -> None:
        if event not in ("call", "c_call"):
            return
        package = _package(frame)
        if event == "c_call":
            if package not in TRUSTED and (name := _outside(*_origin(callee))):
                calls.setdefault(frame.f_code, name)
        elif package not in TRUSTED:
            RAN.add(frame.f_code)
        elif package != "importlib" and (name := _outside(package, frame.f_code.co_name)):
            caller = frame.f_back
            while caller and _package(caller) in ("collections", "contextlib"):
                caller = caller.f_back  # `os.environ.get` is inherited from `Mapping`.
            if caller and _package(caller) not in TRUSTED:
                calls.setdefault(caller.f_code, name)

    previous: Any = sys.getprofile()
    # A profile function sees its own thread only, so backward passes have to stay on it.
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            yield calls
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):
                previous.enable()  # This is how cProfile's is put back.


def _package(frame: FrameType) -> str:
    return package_of(frame.f_globals.get("__name__"))


def _origin(builtin: Any) -> tuple[str, str]:
    """The package and the name of a compiled function or method."""
    owner, name = builtin.__self__, builtin.__name__
    if isinstance(owner, ModuleType):
        return package_of(owner.__name__), name
    if builtin.__module__:
        return package_of(builtin.__module__), name
    kinds = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    return package_of(next((k for k in kinds if name in vars(k)), kinds[0]).__module__), name


def _outside(package: str, name: str) -> str | None:
    package = package.lstrip("_")
    return None if package in _ONLY_COMPUTE and name not in _EXCEPT else f"{package}.{name}"
