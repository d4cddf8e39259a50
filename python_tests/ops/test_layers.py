"""The layer ops against PyTorch's own layers and autograd."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from sat_ext.ops import layers, reference

EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}
# Channels for every width of pack, and for none.
shapes = st.tuples(
    st.integers(0, 3), st.sampled_from([1, 3, 4, 8, 16, 24, 64]), *[st.integers(1, 9)] * 2
)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
windows = st.integers(1, 4).flatmap(
    lambda size: st.tuples(st.just(size), st.integers(1, 3), st.integers(0, size // 2))
)


def batch(shape, dtype, device, offset=0):
    """Few distinct values, so that there are ties and zeros and every sum is exact."""
    n, c, h, w = shape
    memory = torch.randint(-4, 5, (offset + n * c * h * w,)).to(device, dtype) / 4
    return memory[offset:].view(n, h, w, c).permute(0, 3, 1, 2)


@given(shapes, dtypes, st.integers(0, 1), st.booleans(), st.booleans())
def test_relu_and_its_gradient(device, shape, dtype, offset, forks, scaled):
    x, grad, other = (batch(shape, dtype, device, offset) for _ in range(3))
    scale, shift = torch.randint(-4, 5, (2, shape[1]), device=device) / 2
    scale = scale if scaled else torch.ones_like(scale)
    leaf = x.detach().float().requires_grad_()
    expected = F.relu(leaf * scale[:, None, None] + shift[:, None, None])
    expected.backward((grad + other if forks else grad).float())

    for ops in (layers, reference):
        output = ops.scale_relu(x, scale, shift)
        pulled = ops.relu_backward(
            output, grad, other if forks else None, scale=scale if scaled else None
        )
        assert_close((output, pulled), (expected.to(dtype), leaf.grad.to(dtype)), **EXACT)


@given(shapes, dtypes, st.integers(0, 1), windows, windows, st.booleans())
def test_max_pool_and_its_gradient(device, shape, dtype, offset, down, across, ceil_mode):
    pooling = layers.Pooling(*zip(down, across, strict=True))
    assume(all(n + 2 * p >= k for n, (k, _, p) in zip(shape[2:], (down, across), strict=True)))
    x = batch(shape, dtype, device, offset)
    leaf = x.detach().cpu().float().contiguous().requires_grad_()
    expected = F.max_pool2d(leaf.relu(), *pooling, ceil_mode=ceil_mode)
    grad = batch(expected.shape, dtype, device, offset)
    expected.backward(grad.cpu().float())

    for ops in (layers, reference):
        pooled, winners = ops.relu_max_pool(x, pooling, ceil_mode)
        pulled = ops.relu_max_pool_backward(winners, grad, pooling, shape[2:])
        assert_close((pooled.cpu().float(), pulled.cpu().float()), (expected, leaf.grad), **EXACT)


def test_a_nan_wins_its_window_and_a_masked_one_is_dropped(device):
    x = torch.tensor([[[[1, math.nan, -1, -2], [3, 2, 0, -1]]]], device=device)
    pooled, winners = layers.relu_max_pool(x, layers.Pooling((2, 2), (2, 2), (0, 0)))
    assert_close(pooled.flatten().tolist(), [math.nan, 0.0], **EXACT)
    assert winners.flatten().tolist() == [2, 0]
    pulled = layers.relu_backward(x, torch.full_like(x, math.nan))
    assert pulled.isnan().flatten().tolist() == [1, 1, 0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: layers.relu_backward(x, x.contiguous()), "grad must be dense and channels-last"),
        (lambda x: layers.relu_backward(x, x[:1]), "grad has shape"),
        (lambda x: layers.relu_backward(x, x.bfloat16()), "grad must have the dtype"),
        (lambda x: layers.relu_backward(x.double(), x.double()), "float32, bfloat16 or float16"),
        (lambda x: layers.scale_relu(x, torch.ones(2), torch.ones(3)), "each of 3 channels"),
        (lambda x: layers.relu_max_pool(x, ((21, 2), (1, 1), (0, 0))), "too small"),
        (lambda x: layers.relu_max_pool(x, ((16, 2), (1, 1), (0, 0))), "from 1 to 15"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(batch((2, 3, 20, 4), torch.float32, "cpu"))
