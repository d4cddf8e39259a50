"""What only a simulated GPU can tell or do. Tests get this module as the `gpu` fixture."""

import ctypes
import gc
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from simulator import cudnn, libraries
from simulator.libraries import operators, runtime


@dataclass
class Counts:
    """What the cards were asked to do. A copy or a fill within a card counts as a launch."""

    # These are in the order of `Counts` in native/runtime.h.
    launches: int = 0  # Kernels launched outside any graph.
    captured: int = 0  # Kernels recorded into graphs.
    replayed: int = 0  # Kernels run by replays.
    captures: int = 0
    replays: int = 0
    waits: int = 0  # The times that the host waited for a card.
    uploads: int = 0
    downloads: int = 0
    allocations: int = 0  # Calls of cudaMalloc, which torch's allocator keeps rare.
    peak_bytes: int = 0  # The most that was reserved on all cards together.

    operators: Counter = field(default_factory=Counter)  # `launches` and `captured`, by operator.
    wait_sites: Counter = field(default_factory=Counter)  # `waits`, by the line that waited.


_NUMBERS = [name for name, kind in Counts.__annotations__.items() if kind is int]
_totals = (ctypes.c_int64 * len(_NUMBERS)).in_dll(runtime, "simulator_counts")
_open = []


@ctypes.CFUNCTYPE(None)
def _on_wait():
    frame = sys._getframe().f_back
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
        frame = frame.f_back
    site = f"{frame.f_globals.get('__name__')}:{frame.f_lineno}" if frame else "a backward pass"
    for counts in _open:
        counts.wait_sites[site] += 1


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)
def _on_operator(name, launches):
    for counts in _open:
        counts.operators[name.decode()] += launches


@contextmanager
def _setting(variable, value):
    previous, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = previous


def _calling(library, name, callback):
    address = ctypes.cast(callback, ctypes.c_void_p).value
    return _setting(ctypes.c_void_p.in_dll(library, name), address)


@contextmanager
def counting():
    """Yields the `Counts` of a block, which are complete when it ends."""
    counts, before = Counts(), list(_totals)
    runtime.simulator_reset_peak()
    _open.append(counts)
    try:
        with (
            _calling(runtime, "simulator_on_wait", _on_wait),
            _calling(operators, "simulator_on_operator", _on_operator),
        ):
            yield counts
    finally:
        _open.pop()
        for name, now, then in zip(_NUMBERS, _totals, before, strict=True):
            setattr(counts, name, now - then)
        counts.peak_bytes = _totals[-1]
        _totals[-1] = max(_totals[-1], before[-1])  # An enclosing block keeps its own peak.


def dry():
    """Skips the arithmetic on large tensors, so that models of full size run in seconds.

    Launches, waits and memory stay as they are. Values mean nothing: small results of large
    tensors are zero, and large ones are left as they were found.
    """
    return _setting(libraries.dry, True)


@contextmanager
def free_memory(size, card=0):
    """Another program takes so much of the card that only `size` bytes are left free."""
    gc.collect()
    torch.cuda.empty_cache()
    taken = max(torch.cuda.mem_get_info(card)[0] - int(size), 0)
    runtime.simulator_occupy(card, ctypes.c_int64(taken))
    try:
        yield
    finally:
        runtime.simulator_occupy(card, ctypes.c_int64(-taken))


@contextmanager
def missing_engines(refuses):
    """cuDNN finds no engine for the calls where `refuses(operator, input, weight)` is true.

    `operator` is "cudnn_convolution", "cudnn_convolution_relu", "cudnn_convolution_add_relu",
    "cudnn_convolution_transpose" or "convolution_backward".
    """
    cudnn.refusals.append(refuses)
    try:
        yield
    finally:
        cudnn.refusals.remove(refuses)
