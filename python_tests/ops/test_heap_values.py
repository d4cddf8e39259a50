"""The heap ops against hand-computed cases and their plain-PyTorch definitions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sat_ext import ops
from sat_ext.ops import reference

from .strategies import DTYPES, broadcast_values, grid_tensors, shapes

NAN, INF = math.nan, math.inf


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def heap_shape(shape, sharedness):
    return (math.ceil(shape[0] / sharedness), *shape[1:])


def draw_bounds(data, shape, device):
    return (
        data.draw(broadcast_values(shape, device, -0.5, 0.0)),
        data.draw(broadcast_values(shape, device, 0.25, 1.0)),
    )


def test_step_by_hand(device):
    x = torch.tensor([[0.5, 0.0], [1.0, 0.5], [0.25, 0.25]], device=device)
    grad = torch.tensor([[3.0, -1.0], [-1.0, NAN], [0.0, 1e-40]], device=device)
    delta = torch.tensor([[0.125, 0.0], [-0.125, -0.125]], device=device)
    x_adv = torch.empty_like(x)
    ops.heap_step_(delta, x_adv, x, grad, 2, 0.25, 0.25)
    assert delta.tolist() == [[0.25, -0.25], [-0.125, 0.125]]
    assert x_adv.tolist() == [[0.75, 0.0], [1.0, 0.25], [0.125, 0.375]]


def test_sum_keeps_what_half_precision_would_lose(device):
    grad = torch.tensor([4096.0, 1.0, -4096.0, 60000.0, 60000.0], device=device).half()
    assert ops.heap_sum(grad, 3).tolist() == [1.0, 120000.0]


def test_nonfinite_gradients_leave_their_heap_mates_alone(device):
    grad = torch.tensor([[NAN, INF, -INF], [1.0, -1.0, 1.0]], device=device)
    assert ops.heap_sum(grad, 2, skip_nonfinite=True).tolist() == [[1.0, -1.0, 1.0]]
    assert not ops.heap_sum(grad, 2).isfinite().any()
    assert ops.sign_step_(torch.zeros_like(grad), grad, -1, 2).tolist() == [[0, 0, 0], [-1, 1, -1]]


def test_a_nan_pixel_stays_nan(device):
    x = torch.tensor([[NAN, INF, -INF]], device=device)
    expected = torch.tensor([[NAN, 1.0, 0.0]], device=device)
    assert_equal(ops.heap_apply(x, torch.zeros_like(x), 1), expected)


@given(data=st.data(), shape=shapes(), sharedness=st.integers(1, 12), skip=st.booleans())
def test_heap_sum(device, data, shape, sharedness, skip):
    grad = data.draw(grid_tensors(shape, device, nonfinite=True, expand=True))
    assert_equal(
        ops.heap_sum(grad, sharedness, skip_nonfinite=skip),
        reference.heap_sum(grad, sharedness, skip_nonfinite=skip),
    )
    out = data.draw(grid_tensors(heap_shape(shape, sharedness), device))
    expected = reference.heap_sum(grad, sharedness, skip_nonfinite=skip, out=out.clone())
    assert ops.heap_sum(grad, sharedness, skip_nonfinite=skip, out=out) is out
    assert_equal(out, expected)


@given(data=st.data(), shape=shapes(), sharedness=st.integers(1, 12))
def test_heap_apply(device, data, shape, sharedness):
    x = data.draw(grid_tensors(shape, device, expand=True))
    delta = data.draw(grid_tensors(heap_shape(shape, sharedness), device, expand=True))
    out = data.draw(grid_tensors(shape, device))
    bounds = draw_bounds(data, delta.shape, device)
    expected = reference.heap_apply(x, delta, sharedness, bounds=bounds)
    assert_equal(ops.heap_apply(x, delta, sharedness, bounds=bounds), expected)
    expected = reference.heap_apply(x, delta, sharedness, bounds=bounds, out=out.clone())
    assert ops.heap_apply(x, delta, sharedness, bounds=bounds, out=out) is out
    assert_equal(out, expected)


@given(data=st.data(), shape=shapes(min_rank=0))
def test_sign_step(device, data, shape):
    delta = data.draw(grid_tensors(shape, device))
    grad = data.draw(grid_tensors(shape, device, nonfinite=True, expand=True))
    step_size = data.draw(broadcast_values(shape, device, -0.5, 0.5))
    eps = data.draw(broadcast_values(shape, device, 0.0, 1.0))
    expected = reference.sign_step_(delta.clone(), grad, step_size, eps)
    assert ops.sign_step_(delta, grad, step_size, eps) is delta
    assert_equal(delta, expected)


@given(data=st.data(), shape=shapes(min_rank=0))
def test_linf_clip(device, data, shape):
    delta = data.draw(grid_tensors(shape, device))
    eps = data.draw(broadcast_values(shape, device, 0.0, 1.0))
    expected = reference.linf_clip_(delta.clone(), eps)
    assert ops.linf_clip_(delta, eps) is delta
    assert_equal(delta, expected)


def check_step(delta, x_adv, x, grad, *arguments, **options):
    expected_delta, expected_x_adv = delta.clone(), x_adv.clone()
    reference.heap_step_(expected_delta, expected_x_adv, x, grad, *arguments, **options)
    ops.heap_step_(delta, x_adv, x, grad, *arguments, **options)
    assert_equal(delta, expected_delta)
    assert_equal(x_adv, expected_x_adv)


@given(data=st.data(), shape=shapes(), sharedness=st.integers(1, 12))
def test_heap_step(device, data, shape, sharedness):
    heaps = heap_shape(shape, sharedness)
    check_step(
        data.draw(grid_tensors(heaps, device)),
        data.draw(grid_tensors(shape, device)),
        data.draw(grid_tensors(shape, device, expand=True)),
        data.draw(grid_tensors(shape, device, nonfinite=True, expand=True)),
        sharedness,
        data.draw(broadcast_values(heaps, device, -0.5, 0.5)),
        data.draw(broadcast_values(heaps, device, 0.0, 1.0)),
        bounds=draw_bounds(data, heaps, device),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "sharedness"),
    [((70, 3, 32, 32), 64), ((5, 3, 72, 104), 1), ((11, 3, 67, 61), 4), ((6, 5, 40, 52), 6)],
)
def test_step_on_image_batches(device, layout, dtype, shape, sharedness):
    """Dense batches that span many tiles and threads, as the fast paths get them."""

    def batch(shape, dtype):
        values = torch.randint(-64, 65, shape, device=device) / 64
        return values.to(dtype).contiguous(memory_format=layout)

    heaps = heap_shape(shape, sharedness)
    wide = torch.promote_types(dtype, torch.float32)
    per_channel = torch.rand(1, shape[1], 1, 1, device=device)
    per_heap = torch.rand(heaps[0], 1, 1, 1, device=device)
    mask = torch.rand(1, 1, *shape[2:], device=device).round()
    for x_dtype, eps in [(dtype, 0.3), (wide, per_channel), (dtype, per_heap), (wide, mask)]:
        tensors = batch(heaps, wide), batch(shape, dtype), batch(shape, x_dtype)
        bounds = (0, 1) if eps is per_heap else (-per_channel, 1 - per_channel)
        check_step(*tensors, batch(shape, dtype), sharedness, eps / 2, eps, bounds=bounds)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sharedness", [1, 3])
def test_large_unaligned_outputs(device, dtype, sharedness):
    """Large enough for the CPU to write past its cache, which takes aligned stores."""
    x = (torch.randint(-64, 65, (5, 900_001), device=device) / 64).to(dtype)
    x_adv = x.new_empty(x.numel() + 1)[1:].view_as(x)
    delta = ops.heap_sum(x, sharedness)
    assert_equal(delta, reference.heap_sum(x, sharedness))
    check_step(delta, x_adv, x, x, sharedness, 0.125, 0.5)


def test_results_keep_the_layout(device):
    x = torch.rand(5, 3, 4, 6, device=device).bfloat16().to(memory_format=torch.channels_last)
    for sharedness in (2, 5):
        total = ops.heap_sum(x, sharedness)
        assert total.dtype == torch.float32
        assert total.stride() == x.stride()
        result = ops.heap_apply(x, total, sharedness)
        assert (result.dtype, result.stride()) == (x.dtype, x.stride())


def test_sum_of_real_numbers_is_accurate_and_repeatable(device):
    grad = torch.randn(130, 3, 32, 32, device=device)
    total = ops.heap_sum(grad, 64)
    assert_close(total, reference.heap_sum(grad.double(), 64).float(), rtol=0, atol=5e-5)
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(ops.heap_sum(grad, 64), total)
    finally:
        torch.set_num_threads(threads)


def test_offsets_beyond_32_bits(device):
    """Rows 2^31 elements apart. On the CPU the memory between them is never touched."""
    storage = torch.empty(2**32 + 128, dtype=torch.bfloat16, device=device)
    x = storage.as_strided((3, 64), (2**31, 1)).copy_(torch.rand(3, 64))
    x_adv = storage.as_strided((3, 64), (2**31, 1), 64)
    check_step(torch.zeros(2, 64, device=device), x_adv, x, x, 2, 0.125, 0.25)
