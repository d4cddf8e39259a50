"""The fold op against the layers that it replaces, and against its plain-PyTorch definition."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from sat_ext.ops import fold as module
from sat_ext.ops.fold import Fold, Step, fold
from sat_ext.ops.library import PORTABLE

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["kernel", "definition"])
def _either_way(request, monkeypatch):
    if request.param == "definition":
        monkeypatch.setattr(module, "_fold_out", PORTABLE["fold_out"])


def batch_norm(channels, device):
    """A BatchNorm as a function, and as steps."""
    mean, weight, bias = torch.randn(3, channels, device=device)
    variance = torch.rand(channels, device=device)
    steps = Step("sub", mean), Step("div_sqrt", variance, 0.1), Step("mul", weight)
    return (
        lambda x: F.batch_norm(x, mean, variance, weight, bias, eps=0.1),
        [*steps, Step("add", bias)],
    )


@pytest.mark.usefixtures("_either_way")
def test_folded_convolutions_give_a_residual_blocks_sum(device):
    x = torch.randn(2, 3, 5, 5, dtype=torch.float64)
    wide, narrow, bias = (torch.randn(s, device=device) for s in ([4, 3, 3, 3], [4, 3, 1, 1], [4]))
    (first, steps), (second, shortcut) = batch_norm(4, device), batch_norm(4, device)

    def convolve(weight, padding):
        return F.conv2d(x, weight.cpu().double(), padding=padding).to(weight)

    expected = first(convolve(wide, 1) + bias[:, None, None]) + second(convolve(narrow, 0))
    (wide, both), (narrow, _) = fold(
        [
            Fold(wide, torch.float32, [Step("add", bias), *steps], shortcut, torch.channels_last),
            Fold(narrow, torch.float32, shortcut),
        ]
    )
    found = convolve(wide, 1) + convolve(narrow, 0) + both[:, None, None]
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@st.composite
def weights(draw):
    """A shape, an order of its axes in memory, and a step along each; 0 repeats one element."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 7, 0]), min_size=1, max_size=5))
    steps = [draw(st.sampled_from([1, 1, 2, 0])) for _ in shape]
    return shape, draw(st.permutations(range(len(shape)))), steps


def strided(shape, order, steps, device):
    strides, size = [0] * len(shape), 1
    for axis in order:
        strides[axis] = size * steps[axis]
        size *= max(shape[axis] * steps[axis], 1)
    return torch.randn(size + 1, device=device).as_strided(shape, strides, 1)


@pytest.mark.usefixtures("_either_way")
@given(st.lists(st.tuples(weights(), st.sampled_from(DTYPES), st.booleans()), max_size=4))
def test_weights_of_any_strides_are_scaled_and_rounded_once(device, cases):
    layers, expected = [], []
    for description, dtype, last in cases:
        weight = strided(*description, device)
        scale = torch.randn(len(weight), 2, device=device)[:, 1]
        layout = torch.channels_last if last and weight.ndim == 4 else torch.contiguous_format
        steps = [Step("add", number=1), Step("mul", scale), Step("div", scale.new_full([1], 4))]
        layers.append(Fold(weight, dtype, steps, layout=layout))
        scaled = weight * (scale / 4).view(-1, *[1] * (weight.ndim - 1))
        expected.append((scaled.to(dtype), (scale / 4).to(dtype)))
    results = fold(layers)
    assert_close(results, expected, rtol=0, atol=0)
    for (weight, _), layer in zip(results, layers, strict=True):
        assert weight.is_contiguous(memory_format=layer.layout)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_large_weights_and_many_of_them_are_cast_like_pytorchs(device, dtype):
    shapes = [(3, 600, 3, 3), (2, 130, 7, 7), (300, 20, 1, 1), *[(2, 2, 2, 2)] * 250]
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    tensors[0][0, :4, 0, 0] = torch.tensor([math.nan, math.inf, 1e5, 1e-40])
    for layout in (torch.channels_last, torch.contiguous_format):
        results = fold([Fold(tensor, dtype, layout=layout) for tensor in tensors])
        expected = [(tensor.to(dtype, memory_format=layout), None) for tensor in tensors]
        assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
        tensors = [tensor.contiguous(memory_format=layout) for tensor in tensors]


def test_a_weight_that_needs_no_change_is_not_copied():
    weight = torch.randn(4, 3)
    assert fold([Fold(weight, torch.float32)])[0][0] is weight
    ((moved, _),) = fold([Fold(weight[..., None, None], torch.float32, layout=torch.channels_last)])
    assert moved.stride() == (3, 1, 3, 3)


@pytest.mark.cuda
@pytest.mark.usefixtures("_either_way")
def test_a_graph_of_it_reads_the_current_weights():
    weight, scale = torch.ones(4, 3, 3, 3, device="cuda"), torch.ones(4, device="cuda")
    layer = Fold(weight, torch.float16, [Step("add", number=1), Step("mul", scale)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ((folded, bias),) = fold([layer])
    weight.fill_(2), scale.fill_(3)
    graph.replay()
    assert folded.eq(6).all() and bias.eq(3).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda a: {"outs": [torch.empty(4, 2)]}, "out has shape"),
        (lambda a: {"outs": [torch.empty(4, 3).double()]}, "float32, bfloat16 or float16"),
        (lambda a: {"outs": [torch.empty(3, 4).T]}, "out must be dense"),
        (lambda a: {"outs": [torch.empty(4, 6)[:, :3]]}, "out must be dense"),
        (lambda a: {"outs": a["weights"]}, "overlaps"),
        (lambda a: {"biases": [a["outs"][0].view(-1)[8:]]}, "overlaps"),
        (lambda a: {"biases": a["operands"]}, "overlaps"),
        (lambda a: {"biases": [torch.empty(3)]}, "a value for each of 4"),
        (lambda a: {"biases": [torch.empty(4).half()]}, "of out's dtype"),
        (lambda a: {"biases": []}, "each weight needs"),
        (lambda a: {"weights": [torch.ones(4, 3).half()]}, "weight must be float32"),
        (lambda a: {"weights": [torch.ones(())]}, "1 to 5 dimensions"),
        (lambda a: {"operands": [torch.ones(3)]}, "one for each of 4"),
        (lambda a: {"operands": [torch.ones(4).double()]}, "float32 vector"),
        (lambda a: {"numbers": []}, "each step needs"),
        (lambda a: {"ops": [5]}, "no step numbered 5"),
        (lambda a: {"counts": [1, 1]}, "fewer steps"),
        (lambda a: {"counts": [0, 0]}, "more steps"),
        (lambda a: {"counts": [2, -1]}, "0 to 64 steps"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    arguments = {
        **{"outs": [torch.empty(4, 3)], "biases": [torch.empty(4)], "weights": [torch.ones(4, 3)]},
        **{"counts": [1, 0], "ops": [2], "operands": [torch.ones(4)], "numbers": [0.0]},
    }
    with pytest.raises(ValueError, match=message):
        torch.ops.sat_ext.fold_out(**arguments | changes(arguments))


@pytest.mark.cuda
def test_an_operand_on_another_device_is_refused():
    layer = Fold(torch.ones(4, 3, device="cuda"), torch.float32, [Step("mul", torch.ones(4))])
    with pytest.raises(ValueError, match="another device"):
        fold([layer])
