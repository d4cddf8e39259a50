"""Replaying a function of tensors as a CUDA graph."""

import gc
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
_KEPT_SHAPES = 8
# After losing its graphs this often for lack of memory, a replayer stops making new ones.
_MOST_EVICTIONS = 3
_NO_ROOM = "the card has too little memory"
_REPLAYERS: WeakSet["Replayer"] = WeakSet()
# Held during a warm-up or a capture. Whoever finds it taken, be it another thread or a function
# that is about to become part of a larger graph, runs eagerly.
_RECORDING = threading.Lock()


def is_capturing(x: Tensor) -> bool:
    """Whether work on `x` is being recorded, when nothing may wait for its values."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def holding_graphs() -> list["Replayer"]:
    return [replayer for replayer in list(_REPLAYERS) if replayer.graphs]


def drop_graphs(evict: bool = True) -> bool:
    """Free the memory that idle graphs hold, and say whether there were any."""
    for replayer in (holders := holding_graphs()):
        replayer.evict() if evict else replayer.clear()
    return bool(holders)


def ran_out(error: Exception) -> bool:
    """Whether less memory in use might avoid `error`.

    cuDNN and cuBLAS report it in their own words. And torch passes over each convolution engine
    whose workspace does not fit, so that it may end by saying that there is none.
    """
    signs = ("_ALLOC", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def unreserved_bytes(device: torch.device) -> float:
    """How much more torch may take from the card."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free, allowed - torch.cuda.memory_reserved(device))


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

    A graph holds its memory between calls. With `leave_room` it is kept only if the most that the
    process has used so far, such as for a training pass, still fits beside it.
    """

    def __init__(
        self, function: Callable[..., Tensors], warm_up: int = 1, leave_room: bool = False
    ) -> None:
        self.failure: str | None = None
        """Why capturing was given up, if it was."""
        self._function, self._warm_up, self._leave_room = function, warm_up, leave_room
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._evictions = 0
        _REPLAYERS.add(self)

    @property
    def graphs(self) -> list[Any]:
        return [entry.graph for entry in list(self._entries.values()) if entry.graph is not None]

    @property
    def reason(self) -> str | None:
        """Why it holds no graph, if it gave up or lost them."""
        return self.failure or (_NO_ROOM if self._evictions and not self.graphs else None)

    def __call__(self, /, *tensors: Tensor, **settings: Hashable) -> Tensors:
        function = partial(self._function, **settings)
        if self.failure or not _can_capture(tensors[0]):
            return function(*tensors)
        shapes = tuple((t.shape, t.stride(), t.dtype, t.device) for t in tensors)
        entry = self._entry((shapes, *settings.items()))
        if entry.graph is None:
            with warming_up(tensors[0].device) as alone:
                entry.calls += alone
                if alone and entry.calls > self._warm_up:
                    self._capture(entry, function, tensors)
                if entry.graph is None:
                    return function(*tensors)
        torch._foreach_copy_(entry.inputs, tensors)
        entry.graph.replay()
        # The next replay of any of these graphs overwrites the outputs.
        return tuple(output.clone() for output in entry.outputs)

    def clear(self) -> None:
        """Forget the graphs. Each shape warms up again."""
        self._entries = OrderedDict()

    def evict(self) -> None:
        """Forget the graphs because memory ran out."""
        self.clear()
        self._evictions += 1
        if self._evictions >= _MOST_EVICTIONS:
            self.failure = _NO_ROOM

    def _capture(self, entry: _Entry, function: Callable[..., Tensors], tensors: Tensors) -> None:
        device = tensors[0].device
        try:
            inputs = tuple(torch.empty_like(tensor) for tensor in tensors)
            entry.graph, entry.outputs = _record(function, inputs, self.graphs)
            entry.inputs = inputs
        except Exception as error:  # If it is no matter of capturing, the eager run raises it.
            if ran_out(error):
                self.evict()
            else:
                self.failure = _explained(error)
                self.clear()
        if entry.graph is not None and self._leave_room:
            needed = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
            if unreserved_bytes(device) < 1.2 * needed:  # Capturing has emptied torch's cache.
                entry.graph, entry.inputs, entry.outputs = None, (), ()
                self.evict()

    def _entry(self, key: Hashable) -> _Entry:
        entries = self._entries
        entry = entries.get(key) or entries.setdefault(key, _Entry())
        entries.move_to_end(key)
        if len(entries) > _KEPT_SHAPES:
            entries.popitem(last=False)
        return entry


def _explained(error: BaseException) -> str:
    """An aborted capture ends in an error that only refers to the one that aborted it."""
    if "previous error" in str(error) and (cause := error.__context__):
        *_, (frame, _) = traceback.walk_tb(cause.__traceback__)
        return f"in {frame.f_code.co_qualname}, {_explained(cause)}"
    return str(error).partition("\n")[0] or type(error).__name__


def _can_capture(x: Tensor) -> bool:
    return x.is_cuda and not is_capturing(x)


@contextmanager
def warming_up(device: torch.device) -> Iterator[bool]:
    """Run on the stream that graphs are captured on, and say whether that was free."""
    if not _RECORDING.acquire(blocking=False):
        yield False
        return
    try:
        with _side_stream(device):
            yield True
    finally:
        _RECORDING.release()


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
        with _capturing(graph, pool):
            return graph, function(*inputs)
    except BaseException:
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
