"""Replaying a function of tensors as a CUDA graph."""

import gc
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
_KEPT_SHAPES = 8


def is_capturing(x: Tensor) -> bool:
    """Whether work on `x` is being recorded, when nothing may wait for its values."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


@dataclass
class _Entry:
    calls: int = 0
    graph: Any = None
    inputs: Tensors = ()
    outputs: Tensors = ()


class Replayer:
    """Calls `function(*tensors, **settings)`, on a GPU by replaying a graph of it.

    `function` returns a tuple of tensors, leaves its arguments alone, and depends on nothing else
    but tensors that stay at their address. It takes effect exactly once per call. Each combination
    of shapes and (hashable) settings runs eagerly `warm_up` times, so a one-off is never captured.
    """

    def __init__(self, function: Callable[..., Tensors], warm_up: int = 1) -> None:
        self.failure: str | None = None
        """Why capturing was given up, if it was."""
        self._function = function
        self._warm_up = warm_up
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    @property
    def graphs(self) -> list[Any]:
        return [entry.graph for entry in self._entries.values() if entry.graph is not None]

    def __call__(self, /, *tensors: Tensor, **settings: Hashable) -> Tensors:
        function = partial(self._function, **settings)
        if self.failure or not _can_capture(tensors[0]):
            return function(*tensors)
        shapes = tuple((t.shape, t.stride(), t.dtype, t.device) for t in tensors)
        entry = self._entry((shapes, tuple(settings.items())))
        if entry.graph is None:
            with _side_stream(tensors[0].device):
                if entry.calls > self._warm_up:
                    self._capture(entry, function, tensors)
                if entry.graph is None:
                    return function(*tensors)
        for static, tensor in zip(entry.inputs, tensors, strict=True):
            static.copy_(tensor)
        entry.graph.replay()
        # The next replay of any of these graphs overwrites the outputs.
        return tuple(output.clone() for output in entry.outputs)

    def _capture(self, entry: _Entry, function: Callable[..., Tensors], tensors: Tensors) -> None:
        entry.inputs = tuple(torch.empty_like(tensor) for tensor in tensors)
        try:
            entry.graph, entry.outputs = _record(function, entry.inputs, self.graphs)
        except RuntimeError as error:
            self.failure = str(error).partition("\n")[0] or type(error).__name__
            self._entries.clear()

    def _entry(self, key: Hashable) -> _Entry:
        entry = self._entries.setdefault(key, _Entry())
        entry.calls += 1
        self._entries.move_to_end(key)
        if len(self._entries) > _KEPT_SHAPES:
            self._entries.popitem(last=False)
        return entry


def _can_capture(x: Tensor) -> bool:
    return x.is_cuda and not is_capturing(x)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured, and libraries must warm up on the one that is."""
    current, side = torch.cuda.current_stream(device), _stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)


def _record(
    function: Callable[..., Tensors], inputs: Tensors, siblings: list[Any]
) -> tuple[torch.cuda.CUDAGraph, Tensors]:
    # One pool serves all shapes, since no graph's memory is read after another graph has run.
    pool = siblings[0].pool() if siblings else torch.cuda.graph_pool_handle()
    # The end of any graph frees the cuBLAS workspace of its stream, even if others still use it
    # (torch 2.14). Freed now, it is made anew in this graph's pool, which lasts as long as needed.
    _discard_a_graph(inputs[0].device)
    graph = torch.cuda.CUDAGraph()
    try:
        with _capturing(graph, pool), _refusing_syncs():
            return graph, function(*inputs)
    except RuntimeError:
        # A capture that CUDA itself aborts leaves the allocator and the random generator in
        # capture mode. The first is told so; the second is reset by a capture that succeeds.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        _discard_a_graph(inputs[0].device)
        raise


def _discard_a_graph(device: torch.device) -> None:
    graph = torch.cuda.CUDAGraph()
    with _capturing(graph, None):
        torch.zeros(1, device=device)
    graph.reset()


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()  # Destroying an unreachable graph would abort this capture.
    try:
        # Thread-local, or a DataLoader pinning memory on its own thread would abort it too.
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), "thread_local"):
            yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Turn the usual cause of a failed capture into a Python error before CUDA sees it."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
