"""The l2 ops against hand-computed cases and an fp64 oracle that shares no code with them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sat_ext import ops
from sat_ext.ops import reference

from .strategies import DTYPES, broadcast_values, grid_tensors, shapes
from .test_heap_values import assert_equal, draw_bounds, heap_shape

NAN, INF = math.nan, math.inf

both = pytest.mark.parametrize("module", [ops, reference], ids=["kernel", "definition"])


def wide(value, shape):
    return torch.as_tensor(value, dtype=torch.float64).cpu().expand(shape).reshape(shape[0], -1)


def oracle(delta, grad, sharedness, step_size, eps, scale):
    """Row by row, as the documentation says it."""
    result = torch.zeros(delta.shape, dtype=torch.float64)
    if not delta.numel():
        return result
    grad = wide(grad, grad.shape)
    heaps = grad.where(grad.isfinite(), 0).split(sharedness)
    values = (wide(v, delta.shape) for v in (delta, 1 if scale is None else scale, step_size, eps))
    for out, heap, d, s, step, radius in zip(
        result.view(len(delta), -1), heaps, *values, strict=True
    ):
        z, u = torch.where(s == 0, 0, d / s), s * heap.sum(0)
        if u.any():
            z = z + step[0] * u / u.norm()
        if z.norm() > radius[0]:
            z = z * radius[0] / z.norm()
        out.copy_(s * z)
    return result


def assert_lands(delta, expected):
    unit = 1e-13 if delta.dtype == torch.float64 else 1e-6
    rounding = torch.finfo(delta.dtype).eps
    assert_close(delta.cpu().double(), expected, atol=unit, rtol=unit + rounding)


def draw_ball(data, shape, device):
    per_heap = (shape[0], *[1] * (len(shape) - 1))
    step_size = data.draw(broadcast_values(per_heap, device, -2.0, 2.0))
    eps = data.draw(broadcast_values(per_heap, device, 0.0, 4.0))
    scale = data.draw(broadcast_values(shape, device, 0.0, 2.0))
    scale = scale.masked_fill_(scale < 0.5, 0) if torch.is_tensor(scale) else None
    return step_size, eps, scale


@both
def test_step_by_hand(device, module):
    x = torch.tensor([[0.5, 0.0], [1.0, 0.5], [0.25, 0.25]], device=device)
    grad = torch.tensor([[4.0, -4.0], [-1.0, NAN], [0.0, INF]], device=device)
    delta = torch.tensor([[0.0, 0.0], [0.125, -0.125]], device=device)
    x_adv = torch.empty_like(x)
    module.l2_heap_step_(delta, x_adv, x, grad, 2, 1.0, 0.5)
    assert_close(delta.cpu(), torch.tensor([[0.3, -0.4], [0.125, -0.125]]))
    assert_close(x_adv.cpu(), torch.tensor([[0.8, 0.0], [1.0, 0.1], [0.375, 0.125]]))


@both
def test_scale_by_hand(device, module):
    """The step is steepest for z, and what the mask hides has no say, however large it is."""
    scale = torch.tensor([[3.0, 2.0, 0.0]], device=device)
    delta = torch.tensor([[0.0, 0.0, NAN]], device=device)
    module.l2_step_(delta, torch.tensor([[1e-30, 2e-30, 1e38]], device=device), -5, 9, scale=scale)
    assert_close(delta.cpu(), torch.tensor([[-9.0, -8.0, 0.0]]))
    assert_close(module.l2_clip_(delta, 1, scale=scale).cpu(), torch.tensor([[-1.8, -1.6, 0.0]]))


@both
@pytest.mark.parametrize("scale", [None, 0.25, 4.0])
@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        (torch.float32, (-149, -100, -70, 70, 125)),
        (torch.float64, (-1074, -700, -530, -191, -189, -187, 509, 511, 1021)),
    ],
)
def test_the_size_of_a_gradient_does_not_matter(device, module, scale, dtype, exponents):
    rows = [[3 * 2.0**k, -4 * 2.0**k] * 50 for k in exponents]
    grad = torch.tensor(rows, dtype=dtype, device=device)
    factor = scale and grad.new_full((1, 1), scale)
    delta = module.l2_step_(torch.zeros_like(grad), grad, 50**0.5, 10, scale=factor)
    expected = grad.new_tensor([0.6, -0.8] * 50).expand_as(grad) * (scale or 1)
    assert_close(delta, expected, atol=0, rtol=4 * torch.finfo(dtype).eps)


@both
def test_huge_and_tiny_perturbations_are_clipped(device, module):
    delta = torch.tensor([[3e30, 4e30], [3e-30, 4e-30]], device=device)
    module.l2_clip_(delta, delta.new_tensor([[5], [5e-32]]))
    assert_close(delta.cpu(), torch.tensor([[3, 4], [3e-32, 4e-32]]), atol=0, rtol=1e-6)


@both
def test_radii_of_zero_and_infinity(device, module):
    start = torch.randn(4, 100, device=device)
    assert_equal(module.l2_clip_(start.clone(), INF), start)
    assert not module.l2_clip_(torch.zeros_like(start), 0).any()
    # Each row steps back to its origin, where only rounding is left.
    assert not module.l2_step_(start.clone(), start, -start.norm(dim=1, keepdim=True), 0).any()


def test_a_nan_spoils_only_its_own_row(device):
    delta = ops.l2_clip_(torch.tensor([[NAN, 1.0], [0.0, 2.0]], device=device), 1)
    assert_equal(delta.cpu(), torch.tensor([[NAN, NAN], [0.0, 1.0]]))


@both
@given(data=st.data(), shape=shapes())
def test_step_and_clip(device, module, data, shape):
    delta = data.draw(grid_tensors(shape, device))
    grad = data.draw(grid_tensors(shape, device, nonfinite=True, expand=True))
    step_size, eps, scale = draw_ball(data, shape, device)
    expected = oracle(delta, grad, 1, step_size, eps, scale)
    assert module.l2_step_(delta, grad, step_size, eps, scale=scale) is delta
    assert_lands(delta, expected)
    expected = oracle(delta, grad, 1, 0, eps / 2, scale)
    assert module.l2_clip_(delta, eps / 2, scale=scale) is delta
    assert_lands(delta, expected)


def check_heap_step(module, delta, x_adv, x, grad, sharedness, step_size, eps, scale, bounds):
    expected = oracle(delta, grad, sharedness, step_size, eps, scale)
    module.l2_heap_step_(
        delta, x_adv, x, grad, sharedness, step_size, eps, scale=scale, bounds=bounds
    )
    assert_lands(delta, expected)
    assert_equal(x_adv, ops.heap_apply(x, delta, sharedness, bounds=bounds, out=x_adv.clone()))


@both
@given(data=st.data(), shape=shapes(), sharedness=st.integers(1, 12))
def test_heap_step(device, module, data, shape, sharedness):
    heaps = heap_shape(shape, sharedness)
    check_heap_step(
        module,
        data.draw(grid_tensors(heaps, device)),
        data.draw(grid_tensors(shape, device)),
        data.draw(grid_tensors(shape, device, expand=True)),
        data.draw(grid_tensors(shape, device, nonfinite=True, expand=True)),
        sharedness,
        *draw_ball(data, heaps, device),
        draw_bounds(data, heaps, device),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "sharedness"),
    [((70, 3, 32, 32), 64), ((5, 3, 72, 104), 1), ((11, 3, 67, 61), 4), ((3, 3, 96, 100), 3)],
)
def test_heap_step_on_image_batches(device, layout, dtype, shape, sharedness):
    """Dense batches that span many tiles and threads, as the fast paths get them."""

    def batch(shape, dtype):
        values = torch.randint(-64, 65, shape, device=device) / 64
        return values.to(dtype).contiguous(memory_format=layout)

    heaps = heap_shape(shape, sharedness)
    per_channel = 1 + torch.rand(1, 3, 1, 1, device=device)
    eps = 60 * torch.rand(heaps[0], 1, 1, 1, device=device)
    mask = torch.rand(1, 1, *shape[2:], device=device).round()
    for scale, bounds in [(None, (0, 1)), (per_channel, (-per_channel, 1)), (mask, (0, 1))]:
        delta = batch(heaps, torch.promote_types(dtype, torch.float32))
        batches = (batch(shape, dtype) for _ in range(3))
        check_heap_step(ops, delta, *batches, sharedness, eps / 2, eps, scale, bounds)


@pytest.mark.parametrize("shape", [(1, 2_500_001), (3000, 3)], ids=str)
def test_the_ball_holds_to_rounding(device, shape):
    """Equal elements are the worst case for a long sum, since its errors all go one way."""
    delta = torch.full(shape, 0.1, device=device)
    ops.l2_step_(delta, torch.full_like(delta, 0.7), 0.3, 0.15)
    norms = delta.double().square().sum(1).sqrt()
    assert_close(norms, torch.full_like(norms, 0.15), atol=0, rtol=3e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("shape", "sharedness"), [((5, 40_001), 1), ((130, 3072), 64)])
def test_any_number_of_threads_gives_the_same_bits(device, dtype, shape, sharedness):
    x = torch.randn(shape, dtype=dtype, device=device)
    start = x.new_empty(heap_shape(shape, sharedness)).normal_()
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append((start.clone(), torch.empty_like(x)))
            ops.l2_heap_step_(*results[-1], x, x, sharedness, 1.0, 3.0)
            assert_equal(results[-1], results[0])
    finally:
        torch.set_num_threads(threads)


def test_offsets_beyond_32_bits(device):
    """Rows 2^31 elements apart. On the CPU the memory between them is never touched."""
    storage = torch.empty(2**32 + 128, dtype=torch.bfloat16, device=device)
    x = storage.as_strided((3, 64), (2**31, 1)).copy_(torch.rand(3, 64))
    x_adv = storage.as_strided((3, 64), (2**31, 1), 64)
    check_heap_step(ops, torch.zeros(2, 64, device=device), x_adv, x, x, 2, 1, 0.5, None, (0, 1))


def test_the_step_is_two_launches_and_no_wait(gpu):
    x = torch.rand(70, 3, 32, 32, device="cuda")
    delta, x_adv = torch.zeros_like(x[:2]), torch.empty_like(x)
    with gpu.counting() as counts:
        ops.l2_heap_step_(delta, x_adv, x, x, 64, 0.1, 0.2)
    assert (counts.launches, counts.uploads, counts.waits) == (2, 0, 0)


@pytest.mark.cuda
def test_graph_replay_sees_new_values():
    x, grad = torch.rand(2, 7, 3, 8, 8, device="cuda")
    delta, x_adv, eps = torch.zeros_like(x[:2]), torch.empty_like(x), x.new_tensor(0.1)
    ops.l2_heap_step_(delta, x_adv, x, grad, 4, 1.0, eps)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.l2_heap_step_(delta, x_adv, x, grad, 4, 1.0, eps)
    expected = oracle(delta, grad.normal_(), 4, 1.0, eps.fill_(0.5), None)
    graph.replay()
    assert_lands(delta, expected)
    assert_equal(x_adv, ops.heap_apply(x, delta, 4))
