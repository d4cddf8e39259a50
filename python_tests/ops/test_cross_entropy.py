import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sat_ext import ops
from sat_ext.ops import reference

from .strategies import DTYPES, broadcast_values, generators, laid_out, shapes


def check(logits, target, cap=None, **options):
    """Both entry points against the definition in fp64."""
    expected, expected_grad = reference.capped_cross_entropy_with_grad(
        logits.double(), target, cap, **options
    )
    loss, grad = ops.capped_cross_entropy_with_grad(logits, target, cap, **options)
    wide = torch.promote_types(logits.dtype, torch.float32)
    slack = 200 * torch.finfo(wide).eps  # For sums over many classes, in any order.
    assert_close(loss, expected.to(wide), rtol=slack, atol=slack)
    assert_close(grad, expected_grad.to(logits.dtype))
    assert torch.equal(ops.capped_cross_entropy(logits, target, cap, **options), loss)
    return grad


def test_by_hand(device):
    logits = torch.tensor([[0.5, 0.25, 0.25]] * 3, device=device).log()
    target = torch.tensor([0, 1, 255], device=device)
    loss, grad = ops.capped_cross_entropy_with_grad(logits, target, 1.0)
    assert_close(loss.cpu(), torch.tensor([math.log(2), 1.0, 0.0]))
    assert_close(grad.cpu(), torch.tensor([[-0.5, 0.25, 0.25], [0, 0, 0], [0, 0, 0]]))


@given(
    data=st.data(),
    shape=shapes(max_rank=3).filter(lambda shape: 0 < math.prod(shape) < 2000),
    classes=st.sampled_from([19, 1, 2, 10, 32, 100]),
    dtype=st.sampled_from(DTYPES),
    label_dtype=st.sampled_from([torch.int64, torch.uint8, torch.int32, torch.int16]),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
)
def test_matches_definition(device, data, shape, classes, dtype, label_dtype, smoothing):
    generator = data.draw(generators())
    logits = 3 * torch.randn(shape[0], classes, *shape[1:], generator=generator)
    target = torch.randint(classes, shape, generator=generator)
    target[torch.rand(shape, generator=generator) < 0.2] = 255
    weight = torch.rand(classes, generator=generator).to(device)
    check(
        data.draw(laid_out(logits.to(device, dtype), expand=True)),
        data.draw(laid_out(target.to(device, label_dtype), expand=True)),
        data.draw(st.none() | broadcast_values(shape, device, 0.5, 6.0)),
        label_smoothing=smoothing,
        weight=data.draw(st.sampled_from([None, weight])),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 19, 40, 56), (3, 21, 33, 37), (2, 150, 16, 24)], ids=str)
def test_segmentation_batches(device, layout, dtype, shape):
    logits = (3 * torch.randn(shape, device=device)).to(dtype, memory_format=layout)
    target = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    target[0] = 255
    assert check(logits, target, 6.0, label_smoothing=0.1).stride() == logits.stride()


@pytest.mark.parametrize("shape", [(37, 1000), (3, 21843)], ids=str)
def test_many_classes_and_255_is_one_of_them(device, shape):
    target = torch.full(shape[:1], 255, device=device)
    assert check(torch.randn(shape, device=device), target)[:, 255].lt(0).all()


@pytest.mark.parametrize("shape", [(0, 5), (0, 5, 4, 4), (2, 5, 0)], ids=str)
def test_empty(device, shape):
    target = torch.zeros(shape[0], *shape[2:], dtype=torch.int64, device=device)
    loss, grad = ops.capped_cross_entropy_with_grad(torch.zeros(shape, device=device), target)
    assert (loss.shape, grad.shape) == (target.shape, shape)


@pytest.mark.parametrize("classes", [2, 200])
def test_a_confident_example_keeps_its_loss_and_gradient(device, classes):
    margins = torch.linspace(10, 80, 50, device=device)
    logits = torch.zeros(50, classes, device=device).index_put_(
        (torch.arange(50, device=device), torch.tensor(0, device=device)), margins
    )
    target = torch.zeros(50, dtype=torch.int64, device=device)
    loss, grad = ops.capped_cross_entropy_with_grad(logits, target)
    others = (classes - 1) * (-margins.double()).exp()
    assert_close(loss.double(), others.log1p(), rtol=2e-5, atol=0)
    assert_close(grad[:, 0].double(), -others / (1 + others), rtol=2e-5, atol=0)


def test_the_cap_ignores_smoothing(device):
    logits, target = torch.tensor([[60.0, 0.0]], device=device), torch.tensor([0], device=device)
    loss, grad = ops.capped_cross_entropy_with_grad(logits, target, 1.6, label_smoothing=0.1)
    assert loss.item() == pytest.approx(3.0)
    assert grad[0].tolist() == pytest.approx([0.05, -0.05])


@pytest.mark.parametrize("classes", [3, 200])
def test_extreme_logits(device, classes):
    logits = torch.randn(5, classes, device=device)
    logits[0] *= 1e4
    logits[1, 1] = -math.inf
    target = torch.tensor([0, 0, 0, -7, 0], device=device)
    check(logits, target, ignore_index=-7)
    logits[2:4, 2] = logits[4, 0] = math.nan
    loss, grad = ops.capped_cross_entropy_with_grad(logits, target, 5.0, ignore_index=-7)
    assert loss.isnan().tolist() == [False, False, True, False, True]
    assert grad[2].isnan().all()
    assert grad[3].eq(0).all()


@pytest.mark.parametrize("label", [19, -1, 2**32])
def test_a_label_that_is_no_class(device, label):
    logits, target = torch.randn(2, 19, device=device), torch.tensor([3, label], device=device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"label {label} but there are 19 classes"):
            ops.capped_cross_entropy(logits, target)
    else:
        loss, grad = ops.capped_cross_entropy_with_grad(logits, target)
        assert loss.isnan().tolist() == [False, True]
        assert grad[1].eq(0).all()
