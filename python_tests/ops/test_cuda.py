"""What only a GPU can show. The other files also run on every GPU present."""

import pytest
import torch
from torch.testing import assert_close

from sat_ext import ops
from sat_ext.ops import reference

pytestmark = pytest.mark.cuda


def inputs():
    x = torch.rand(70, 3, 32, 32, device="cuda")
    target = torch.randint(3, (70, 32, 32), device="cuda")
    return torch.zeros(2, 3, 32, 32, device="cuda"), torch.empty_like(x), x, target


def step(delta, x_adv, x, target, eps):
    _, grad = ops.capped_cross_entropy_with_grad(x, target, 2.0)
    ops.heap_step_(delta, x_adv, x, grad, 64, 0.25, eps)
    ops.sign_step_(delta, ops.heap_sum(grad, 64), 0.125, 1.0)
    return ops.heap_apply(x_adv, ops.linf_clip_(delta, eps), 64)


def test_graph_replay_sees_new_values():
    delta, *rest = inputs()
    eps = torch.tensor(0.1, device="cuda")
    step(delta, *rest, eps)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step(delta, *rest, eps)
    delta.zero_()
    eps.fill_(0.3)
    graph.replay()
    assert torch.equal(result, step(torch.zeros_like(delta), *rest, 0.3))


def test_no_host_sync():
    tensors = inputs()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*tensors, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tensors[0].abs().max().item() == pytest.approx(0.1)


def test_runs_on_the_current_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        delta = ops.linf_clip_(torch.zeros(1024, device="cuda"), 0.5)
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would overtake the fill
        ops.linf_clip_(delta.fill_(1), 0.5)
    torch.cuda.synchronize()
    assert delta.eq(0.5).all()


def test_the_step_is_one_launch(gpu):
    delta, x_adv, x, _ = inputs()
    with gpu.counting() as counts:
        ops.heap_step_(delta, x_adv, x, x, 64, 0.1, 0.2)
    assert (counts.launches, counts.uploads, counts.waits) == (1, 0, 0)


@pytest.mark.real_card
def test_the_profiler_sees_one_launch():
    delta, x_adv, x, _ = inputs()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops.heap_step_(delta, x_adv, x, x, 64, 0.1, 0.2)
        torch.cuda.synchronize()
    on_device = torch.autograd.DeviceType.CUDA
    assert sum(event.device_type == on_device for event in profile.events()) == 1


@pytest.mark.real_card
def test_more_than_2_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    x = torch.rand(2**11 + 1, 2**20, dtype=torch.bfloat16, device="cuda")
    x_adv = torch.empty_like(x)
    for sharedness in (1, 2**10):
        delta = torch.zeros(2**11 // sharedness + 1, 2**20, device="cuda")
        ops.heap_step_(delta, x_adv, x, x, sharedness, 0.25, 1.0)
        assert torch.equal(delta[-1], 0.25 * x[-1].sign().float())
        assert torch.equal(x_adv[-1:], reference.heap_apply(x[-1:], delta[-1:], 1))
    del x_adv, delta
    logits = x.view(len(x), 16, -1)
    target = torch.ones(len(x), logits.shape[2], dtype=torch.uint8, device="cuda")
    loss, grad = ops.capped_cross_entropy_with_grad(logits, target)
    expected = reference.capped_cross_entropy_with_grad(logits[-1:], target[-1:])
    assert_close((loss[-1:], grad[-1:]), expected)
