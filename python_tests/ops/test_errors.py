"""Bad arguments get a clear error before anything is written."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_unflatten

from sat_ext import ops
from sat_ext.ops.library import PORTABLE
from sat_ext.ops.samples import copied, samples


def step_arguments(device):
    x = torch.rand(5, 3, 4, 4, device=device)
    return {
        "delta": torch.zeros(3, 3, 4, 4, device=device),
        "x_adv": torch.zeros_like(x),
        "x": x,
        "grad": torch.ones_like(x),
        "sharedness": 2,
        "step_size": 0.1,
        "eps": 0.2,
    }


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("sharedness", lambda a: 0, "sharedness must be at least 1"),
        ("sharedness", lambda a: 3, r"delta has shape \[3, 3, 4, 4\].* makes 2 heaps"),
        ("grad", lambda a: a["grad"][:, :1], r"grad has shape \[5, 1, 4, 4\]"),
        ("x_adv", lambda a: a["x_adv"][:4], r"x_adv has shape \[4, 3, 4, 4\]"),
        ("x", lambda a: a["x"].byte(), "x must be float"),
        ("eps", lambda a: a["x"].new_ones(3), r"eps has shape \[3\] but must be 0-d"),
        ("eps", lambda a: a["x"].new_ones(1, 2, 1, 1), "broadcast to"),
        ("eps", lambda a: -0.1, "eps must be at least 0"),
        ("step_size", lambda a: math.nan, "step_size is NaN"),
        ("bounds", lambda a: (1, 0), r"bounds must be \(low, high\)"),
        ("x", lambda a: a["x_adv"], "x_adv is written but overlaps x"),
        ("grad", lambda a: a["x_adv"].transpose(2, 3), "x_adv is written but overlaps grad"),
        ("delta", lambda a: a["x_adv"][2:], "delta is written but overlaps x_adv"),
        ("eps", lambda a: a["delta"][:, :1, :1, :1], "delta is written but overlaps eps"),
        ("delta", lambda a: a["delta"][:1].expand(3, -1, -1, -1), "overlaps itself"),
        ("delta", lambda a: a["delta"].requires_grad_(), "delta requires grad"),
    ],
)
@pytest.mark.parametrize("step", [ops.heap_step_, ops.l2_heap_step_])
def test_heap_step(device, step, name, spoil, message):
    arguments = step_arguments(device)
    arguments[name] = spoil(arguments)
    with pytest.raises(ValueError, match=message):
        step(**arguments)
    assert not arguments["delta"].any()
    assert not arguments["x_adv"].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.heap_sum(x, 0), "sharedness must be at least 1"),
        (lambda x: ops.heap_sum(x[0, 0], 1), "needs a batch dimension"),
        (lambda x: ops.heap_sum(x.long(), 1), "grad must be float"),
        (lambda x: ops.heap_apply(x, x, 2), "makes 2 heaps"),
        (lambda x: ops.heap_apply(x, x.clone(), 1, out=x), "out is written but overlaps x"),
        (lambda x: ops.heap_apply(x, x, 1, bounds=(x.requires_grad_(), 1)), "requires grad"),
        (lambda x: ops.sign_step_(x, x[:1].clone(), 1, 1), "grad has shape"),
        (lambda x: ops.sign_step_(x[1:], x[:-1], 1, 1), "overlaps grad"),
        (lambda x: ops.sign_step_(x[:, 1:], x[:, :-1], 1, 1), "overlaps grad"),
        (lambda x: ops.linf_clip_(x, x > 0), "eps must be float"),
        (lambda x: ops.l2_clip_(x[0, 0], 1), "delta needs a batch dimension"),
        (lambda x: ops.l2_clip_(x, x.clone()), "one value for each heap"),
        (lambda x: ops.l2_clip_(x, 1, scale=x[0].clone()), r"scale has shape \[6\]"),
        (lambda x: ops.l2_clip_(x, 1, scale=x > 0), "scale must be float"),
        (lambda x: ops.l2_clip_(x, 1, scale=x[:1]), "overlaps scale"),
        (lambda x: ops.l2_step_(x, x[:1].clone(), 1, 1), "grad has shape"),
        (lambda x: ops.l2_step_(x, x.clone(), x[:1].clone(), 1), "one value for each heap"),
        (lambda x: ops.l2_step_(x, x.clone(), math.inf, 1), "step_size must be finite"),
        (lambda x: ops.capped_cross_entropy(x[0], x[0].long()), "logits must have shape"),
        (lambda x: ops.capped_cross_entropy(x, x[:, 0]), "target must hold class indices"),
        (lambda x: ops.capped_cross_entropy(x, x[0].long()), "target has shape"),
        (lambda x: ops.capped_cross_entropy(x, x[:, 0].long(), -1), "cap must be at least 0"),
        (lambda x: ops.capped_cross_entropy(x, x[:, 0].long(), weight=x[:, 0]), "6 classes"),
        (lambda x: ops.capped_cross_entropy(x, x[:, 0].long(), label_smoothing=2), r"\[0, 1\]"),
    ],
)
def test_other_ops(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(4, 6, device=device))


@pytest.mark.parametrize("name", PORTABLE)
def test_any_one_meta_tensor_is_refused(device, name):
    op = getattr(torch.ops.sat_ext, name)
    items, structure = tree_flatten(copied(samples()[name], device))
    op(*copied(samples()[name], "meta"))  # All of them may be meta.
    tensors = [item for item in items if torch.is_tensor(item)]
    for odd in tensors if len(tensors) > 1 else []:
        mixed = [item.to("meta") if item is odd else item for item in items]
        with pytest.raises(ValueError, match=r"must be on one device.*meta"):
            op(*tree_unflatten(mixed, structure))


def zero_labels(x):
    return x.new_zeros(len(x), dtype=torch.long)


@pytest.mark.parametrize(
    "call",
    [
        lambda t, x: ops.heap_sum(t, 2),
        lambda t, x: ops.heap_apply(t, x, 1),
        lambda t, x: ops.heap_apply(x, t, 1, out=torch.empty_like(x)),
        lambda t, x: ops.heap_apply(x.requires_grad_(), t, 1),
        lambda t, x: ops.heap_apply(x, x, 1, bounds=(0, t)),
        lambda t, x: ops.linf_clip_(t.clone(), 0.1),
        lambda t, x: ops.sign_step_(x, x.clone(), t, 1),
        lambda t, x: ops.l2_clip_(x, 0.1, scale=t),
        lambda t, x: ops.capped_cross_entropy(t, zero_labels(x)),
    ],
)
def test_a_tangent_is_never_dropped(device, call):
    x = torch.rand(4, 6, device=device)
    with forward_ad.dual_level():
        call(x.clone(), x.clone())  # Without a tangent there is nothing to lose.
        with pytest.raises(NotImplementedError, match=r"forward.mode"):
            call(forward_ad.make_dual(x.clone(), x), x.clone())
    with pytest.raises(RuntimeError):
        torch.func.jvp(lambda t: call(t, x.clone()), (x,), (x,))


def test_interleaved_slices_do_not_overlap(device):
    both = torch.tensor([[0.0, 0.0, 1.0, -1.0]] * 2, device=device)
    ops.sign_step_(both[:, :2], both[:, 2:], 0.5, 1)
    assert both.tolist() == [[0.5, -0.5, 1.0, -1.0]] * 2


@pytest.mark.cuda
def test_mixed_devices():
    with pytest.raises(ValueError, match="grad is on cpu but delta is on cuda:0"):
        ops.sign_step_(torch.zeros(3, device="cuda:0"), torch.ones(3), 1, 1)
