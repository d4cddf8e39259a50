"""Hypothesis strategies for tensors of every dtype and layout."""

import math

import torch
from hypothesis import strategies as st

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@st.composite
def shapes(draw, min_rank=1, max_rank=5):
    rank = draw(st.integers(min_rank, max_rank))
    sizes = st.sampled_from([3, 1, 2, 4, 5, 8, 17, 33] * 3 + [0])
    return draw(st.tuples(*[sizes] * rank).filter(lambda shape: math.prod(shape) <= 50_000))


@st.composite
def laid_out(draw, values, expand=False):
    """`values` in permuted, gapped or unaligned memory; with `expand`, perhaps repeated."""
    dims = range(values.dim())
    order = draw(st.permutations(dims))
    step, offset = draw(st.sampled_from([(1, 0), (1, 0), (1, 1), (2, 0)]))
    storage = values.new_empty(values.numel() * step + offset)[offset::step]
    tensor = storage.view([values.shape[d] for d in order]).permute([order.index(d) for d in dims])
    tensor.copy_(values)
    if expand and values.numel() > 1 and draw(st.integers(0, 5)) == 5:
        return tensor.narrow(draw(st.sampled_from(dims)), 0, 1).expand(values.shape)
    return tensor


@st.composite
def generators(draw):
    return torch.Generator().manual_seed(draw(st.integers(0, 2**16)))


@st.composite
def grid_tensors(draw, shape, device, nonfinite=False, expand=False):
    """Multiples of 1/64, whose sums are exact in any order, so that results must be equal."""
    generator = draw(generators())
    values = torch.randint(-64, 65, shape, generator=generator) / 64
    for special in (math.nan, math.inf, -math.inf) if nonfinite else ():
        values[torch.rand(shape, generator=generator) < 0.02] = special
    return draw(laid_out(values.to(device, draw(st.sampled_from(DTYPES))), expand))


@st.composite
def broadcast_values(draw, shape, device, low, high):
    """A number, a 0-d tensor, or a tensor that broadcasts to `shape`."""
    kind = draw(st.sampled_from(["number", "tensor", "tensor", "0-d"]))
    sizes = [size if draw(st.booleans()) else 1 for size in shape] if kind == "tensor" else []
    values = low + (high - low) * torch.rand(sizes, generator=draw(generators()))
    if kind == "number":
        return values.item()
    return draw(laid_out(values.to(device, draw(st.sampled_from(DTYPES)))))
