"""The ops under autograd, autocast, torch.compile and the op registry's own checks."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from sat_ext import ops
from sat_ext.ops import reference
from sat_ext.ops.library import PORTABLE
from sat_ext.ops.samples import compare, copied, samples


@pytest.mark.parametrize("name", PORTABLE)
def test_opcheck(device, name):
    op = getattr(torch.ops.sat_ext, name).default
    results = torch.library.opcheck(op, copied(samples()[name], device))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", PORTABLE)
def test_devices_without_kernels_get_the_same_results(device, name):
    compare(name, samples()[name], device)


def leaf(*shape, device):
    return torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_heap_gradients(device, check):
    x, delta = leaf(5, 2, 3, device=device), leaf(3, 2, 3, device=device)
    low = torch.rand(3, 1, 1, device=device)
    assert check(lambda x: ops.heap_sum(x.transpose(1, 2), 2), x)
    assert check(lambda x, delta: ops.heap_apply(x, delta, 2, bounds=(low, 1.2)), (x, delta))


def test_skipped_elements_have_no_gradient(device):
    grad = torch.tensor([1.0, math.nan, math.inf], device=device, requires_grad=True)
    ops.heap_sum(grad, 3, skip_nonfinite=True).sum().backward()
    assert grad.grad.tolist() == [1, 0, 0]


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("shape", [(6, 4), (2, 4, 3, 2), (2, 100)], ids=str)
def test_loss_gradient(device, shape, smoothing):
    target = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    target.view(-1)[0] = 255
    options = {"label_smoothing": smoothing, "weight": torch.rand(shape[1], device=device)}
    cap = math.log(shape[1]) + 0.2
    assert gradcheck(
        lambda z: ops.capped_cross_entropy(z, target, cap, **options), leaf(*shape, device=device)
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda t, x: ops.linf_clip_(t, 0.1),
        lambda t, x: ops.sign_step_(t, x, 0.1, 1),
        lambda t, x: ops.heap_apply(x, x, 1, out=t),
        lambda t, x: ops.l2_clip_(t, 0.1),
        lambda t, x: ops.l2_heap_step_(x.clone(), t, x, x, 1, 0.1, 1),
        lambda t, x: ops.heap_step_(t, x.clone(), x, x, 1, 0.1, 1),
        lambda t, x: ops.heap_step_(x.clone(), t, x, x, 1, 0.1, 1),
    ],
)
def test_autograd_notices_writes(device, write):
    saved = torch.rand(4, device=device)
    loss = (leaf(4, device=device).float() * saved).sum()
    write(saved, torch.rand(4, device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def every_op(module, x, delta, target, eps):
    """An attack step and a training step in miniature, from `ops` or from `reference`."""
    x_adv = torch.empty_like(x)
    _, grad = module.capped_cross_entropy_with_grad(x, target, 1.2)
    module.heap_step_(delta, x_adv, x.detach(), grad, 2, 0.1, eps)
    module.sign_step_(delta, module.heap_sum(x_adv - 0.5, 2), eps / 4, 1.0)
    module.linf_clip_(delta, 0.15)
    module.l2_heap_step_(delta, x_adv, x.detach(), grad, 2, 0.1, 0.5, scale=1 + eps)
    module.l2_clip_(module.l2_step_(delta, module.heap_sum(x_adv, 2), -0.1, 0.5), 0.4)
    logits = module.heap_apply(x, delta, 2)
    loss = module.capped_cross_entropy(logits, target, 1.2, label_smoothing=0.1)
    return module.heap_sum(loss, 2)


def run_every_op(function, module, device, rows=5):
    torch.manual_seed(rows)
    x = torch.rand(rows, 3, 4, 4, device=device).to(memory_format=torch.channels_last)
    delta = torch.zeros(math.ceil(rows / 2), 3, 4, 4, device=device)
    target = torch.randint(3, (rows, 4, 4), device=device)
    x.requires_grad_(torch.is_grad_enabled())
    result = function(module, x, delta, target, torch.rand(1, 3, 1, 1, device=device))
    return result, delta, torch.autograd.grad(result.sum(), x) if x.requires_grad else None


@pytest.mark.real_card
def test_compile(device):
    compiled = torch.compile(every_op, fullgraph=True)
    for rows in (5, 8):  # the second size makes the batch dimension symbolic
        expected = run_every_op(every_op, reference, device, rows)
        assert_close(run_every_op(compiled, ops, device, rows), expected)


def test_autocast_and_inference_mode(device):
    expected = run_every_op(every_op, reference, device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(run_every_op(every_op, ops, device), expected)
    with torch.inference_mode():
        for module in (ops, reference):
            assert_close(run_every_op(every_op, module, device)[:2], expected[:2])
