import pytest
import torch

import sat_ext
from sat_ext import ops, selfcheck
from sat_ext.cli import main
from sat_ext.ops.library import PORTABLE


@pytest.fixture
def spoil():
    """`spoil(name, device, change)` replaces a kernel by its definition and then `change`."""
    ops.build_info()  # Loads the CUDA kernels now, lest they replace the spoilt one.
    with torch.library._scoped_library("sat_ext", "IMPL") as library:

        def replace(name, device, change):
            def kernel(*arguments):
                PORTABLE[name](*arguments)
                change(*arguments)

            library.impl(name, kernel, device.type.upper(), allow_override=True)

        yield replace


def failures(device):
    return {name: detail for name, passed, detail in selfcheck.check(device) if not passed}


def test_every_registered_op_is_checked_and_passes(device):
    outcomes = list(selfcheck.check(device))
    registered = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("sat_ext::")]
    assert {name for name, *_ in outcomes} == {
        name.removeprefix("sat_ext::").removesuffix("_out") for name in [*registered, "attack"]
    }
    assert [outcome for outcome in outcomes if not outcome.passed] == []
    assert ("as a CUDA graph" in outcomes[-1].detail) == (device.type == "cuda")


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_one_wrong_element_in_one_dtype_is_found(device, spoil):
    def change(out, grad, *_):
        if grad.dtype == torch.float16:
            out[(-1,) * out.dim()].add_(0.01)

    spoil("heap_sum_out", device, change)
    found = failures(device)
    assert list(found) == ["heap_sum"]
    assert "torch.float16" in found["heap_sum"]


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_the_command_fails_on_a_kernel_that_does_not_start(spoil, capsys):
    def crash(*_):
        raise RuntimeError("no kernel image")

    spoil("scale_relu_out", torch.device("cpu"), crash)
    assert main(["info", "--check"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "cpu scale_relu FAILED no kernel image" in lines
    assert "cpu heap_sum ok" in lines


def test_an_attack_on_stale_weights_is_found(monkeypatch):
    real = sat_ext.HeapAdversary
    monkeypatch.setattr(selfcheck, "PORTABLE", {})
    monkeypatch.setattr(
        sat_ext, "HeapAdversary", lambda model, *a, **k: real(selfcheck.deepcopy(model), *a, **k)
    )
    assert list(failures(torch.device("cpu"))) == ["attack"]
