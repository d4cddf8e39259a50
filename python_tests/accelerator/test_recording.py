"""What surrounds a capture, against a mock of `torch.cuda` with the hazards of the real one."""

import gc
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from sat_ext.accelerator import capture


@pytest.fixture
def cuda(monkeypatch):
    """`workspace` is the pool that holds cuBLAS's; a warm-up has left it in ordinary memory."""
    state = SimpleNamespace(workspace="ordinary", pool=None, sync_mode=0)

    class Graph:
        def reset(self):
            state.workspace = None

    @contextmanager
    def graph(graph, pool, stream, mode):
        state.pool = pool
        yield

    mocks = {
        "CUDAGraph": Graph,
        "graph": graph,
        "graph_pool_handle": lambda: "private",
        "current_stream": lambda: None,
        "current_device": lambda: 0,
        "get_sync_debug_mode": lambda: state.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(state, "sync_mode", mode),
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None, raising=False)
    return state


def test_a_graph_owns_its_cublas_workspace(cuda):
    def product(x):
        cuda.workspace = cuda.workspace or cuda.pool
        return (x,)

    capture._record(product, (torch.zeros(1),), [])
    assert cuda.workspace == "private"


@pytest.mark.parametrize("fails", [False, True])
def test_collections_and_syncs_are_barred_only_while_recording(cuda, fails):
    seen = []

    def function(x):
        seen.append((gc.isenabled(), cuda.sync_mode))
        if fails:
            raise RuntimeError("it waits")
        return (x,)

    with pytest.raises(RuntimeError, match="it waits") if fails else nullcontext():
        capture._record(function, (torch.zeros(1),), [])
    assert seen == [(False, "error")]
    assert (gc.isenabled(), cuda.sync_mode) == (True, 0)
