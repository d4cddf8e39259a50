"""For each op: its buffers, and the ways of computing it that are compared.

`ours` and `eager` allocate their results where the op's plain call does; `ours_out` and `eager_out`
write into buffers. `compiled` is what goes to torch.compile. Only ours screens gradients for NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from sat_ext import ops

from .cases import Case

EPS, STEP = 8 / 255, 2 / 255
L2_EPS, L2_STEP = 0.5, 0.125
SMOOTHING, VOID = 0.1, 255


@dataclass
class Contest:
    buffers: Callable[[], SimpleNamespace]  # a fresh set, which every contender takes
    moved: tuple[str, ...]  # the buffers that must be read or written, once for each mention
    contenders: dict[str, Callable]  # each returns its results
    tolerance: float = 0.0


def heap_buffers(case: Case, device: torch.device, names: str) -> SimpleNamespace:
    def grid(tensor):  # multiples of 1/64 add exactly, so all contenders must find the same signs
        return tensor.random_(-64, 65).div_(64)

    makers = {
        "x": lambda: grid(case.empty(device)).abs_(),
        "grad": lambda: grid(case.empty(device)),
        "x_adv": lambda: case.empty(device).zero_(),
        "delta": lambda: grid(case.empty(device, per_heap=True)).mul_(2 * EPS),
        "total": lambda: case.empty(device, per_heap=True).zero_(),
    }
    return SimpleNamespace(**{name: makers[name]() for name in names.split()})


def by_heap(s, per_heap, *batches):
    """Views [H, 1, ...] and [H, s, ...] of the whole heaps, then of a short last one."""
    whole, rest = divmod(len(batches[0]), s)
    if not rest:
        return [(per_heap.unsqueeze(1), *(t.unflatten(0, (whole, s)) for t in batches))]
    return [
        *by_heap(s, per_heap[:whole], *(t[:-rest] for t in batches)),
        *by_heap(rest, per_heap[whole:], *(t[-rest:] for t in batches)),
    ]


def eager_sum(grad, s):
    if len(grad) % s:
        return torch.stack([heap.sum(0, dtype=torch.float32) for heap in grad.split(s)])
    return grad.unflatten(0, (-1, s)).sum(1, dtype=torch.float32)


def eager_sum_out(grad, s, out):
    if s == 1:
        return out.copy_(grad)
    for total, heaps in by_heap(s, out, grad):
        torch.sum(heaps, 1, keepdim=True, dtype=torch.float32, out=total)
    return out


def eager_apply(x, delta, s):
    if len(x) % s:
        return (x + delta.repeat_interleave(s, 0)[: len(x)]).clamp(0, 1).to(x.dtype)
    return (x.unflatten(0, (-1, s)) + delta.unsqueeze(1)).clamp(0, 1).flatten(0, 1).to(x.dtype)


def eager_apply_out(x, delta, s, out):
    for shared, heaps, result in by_heap(s, delta, x, out):
        torch.add(heaps, shared, out=result)
    return out.clamp_(0, 1)


def eager_step(delta, grad):
    return (delta + STEP * grad.sign().float()).clamp(-EPS, EPS)


def eager_step_out(delta, grad, scratch):
    return delta.add_(torch.sign(grad, out=scratch), alpha=STEP).clamp_(-EPS, EPS)


def heap_sum(case: Case, device: torch.device) -> Contest:
    s = case.sharedness
    return Contest(
        partial(heap_buffers, case, device, "grad total"),
        ("grad", "total"),
        {
            "ours": lambda b: ops.heap_sum(b.grad, s),
            "ours_out": lambda b: ops.heap_sum(b.grad, s, out=b.total),
            "eager": lambda b: eager_sum(b.grad, s),
            "eager_out": lambda b: eager_sum_out(b.grad, s, b.total),
            "compiled": lambda b: b.total.copy_(eager_sum(b.grad, s)),
        },
    )


def heap_apply(case: Case, device: torch.device) -> Contest:
    s = case.sharedness
    return Contest(
        partial(heap_buffers, case, device, "x delta x_adv"),
        ("x", "delta", "x_adv"),
        {
            "ours": lambda b: ops.heap_apply(b.x, b.delta, s),
            "ours_out": lambda b: ops.heap_apply(b.x, b.delta, s, out=b.x_adv),
            "eager": lambda b: eager_apply(b.x, b.delta, s),
            "eager_out": lambda b: eager_apply_out(b.x, b.delta, s, b.x_adv),
            "compiled": lambda b: b.x_adv.copy_(eager_apply(b.x, b.delta, s)),
        },
    )


def sign_step_(case: Case, device: torch.device) -> Contest:
    return Contest(
        partial(heap_buffers, case, device, "delta grad x_adv"),
        ("grad", "delta", "delta"),
        {
            "ours": lambda b: ops.sign_step_(b.delta, b.grad, STEP, EPS),
            "eager": lambda b: eager_step(b.delta, b.grad),
            "eager_out": lambda b: eager_step_out(b.delta, b.grad, scratch=b.x_adv),
            "compiled": lambda b: b.delta.copy_(eager_step(b.delta, b.grad)),
        },
    )


def linf_clip_(case: Case, device: torch.device) -> Contest:
    return Contest(
        partial(heap_buffers, case, device, "delta"),
        ("delta", "delta"),
        {
            "ours": lambda b: ops.linf_clip_(b.delta, EPS),
            "eager": lambda b: b.delta.clamp(-EPS, EPS),
            "eager_out": lambda b: b.delta.clamp_(-EPS, EPS),
            "compiled": lambda b: b.delta.clamp_(-EPS, EPS),
        },
    )


def heap_step_(case: Case, device: torch.device) -> Contest:
    s = case.sharedness

    def ours(b):
        ops.heap_step_(b.delta, b.x_adv, b.x, b.grad, s, STEP, EPS)
        return b.delta, b.x_adv

    def eager(b):
        delta = eager_step(b.delta, b.grad if s == 1 else eager_sum(b.grad, s))
        return delta, eager_apply(b.x, delta, s)

    def eager_out(b):
        if s == 1:
            eager_step_out(b.delta, b.grad, scratch=b.x_adv)
        else:
            eager_step_out(b.delta, eager_sum_out(b.grad, s, b.total), scratch=b.total)
        return b.delta, eager_apply_out(b.x, b.delta, s, b.x_adv)

    def compiled(b):
        delta, x_adv = eager(b)
        return b.delta.copy_(delta), b.x_adv.copy_(x_adv)

    return Contest(
        partial(heap_buffers, case, device, "delta x_adv x grad total"),
        ("grad", "x", "x_adv", "delta", "delta"),
        {"ours": ours, "eager": eager, "eager_out": eager_out, "compiled": compiled},
    )


def row_norms(rows):
    return torch.linalg.vector_norm(rows, dim=(1, 2, 3), keepdim=True, dtype=torch.float32)


def l2_factor(delta):
    return (L2_EPS / row_norms(delta)).clamp(max=1)


def eager_l2_step(delta, grad):
    delta = delta + grad * (L2_STEP / row_norms(grad).clamp(min=1e-12))
    return delta * l2_factor(delta)


def eager_l2_step_out(delta, grad):
    delta.addcmul_(grad, L2_STEP / row_norms(grad).clamp(min=1e-12))
    return delta.mul_(l2_factor(delta))


def l2_clip_(case: Case, device: torch.device) -> Contest:
    return Contest(
        partial(heap_buffers, case, device, "delta"),
        ("delta", "delta"),
        {
            "ours": lambda b: ops.l2_clip_(b.delta, L2_EPS),
            "eager": lambda b: b.delta * l2_factor(b.delta),
            "eager_out": lambda b: b.delta.mul_(l2_factor(b.delta)),
            "compiled": lambda b: b.delta.mul_(l2_factor(b.delta)),
        },
        tolerance=2e-5,
    )


def l2_step_(case: Case, device: torch.device) -> Contest:
    return Contest(
        partial(heap_buffers, case, device, "delta grad"),
        ("grad", "delta", "delta"),
        {
            "ours": lambda b: ops.l2_step_(b.delta, b.grad, L2_STEP, L2_EPS),
            "eager": lambda b: eager_l2_step(b.delta, b.grad),
            "eager_out": lambda b: eager_l2_step_out(b.delta, b.grad),
            "compiled": lambda b: b.delta.copy_(eager_l2_step(b.delta, b.grad)),
        },
        tolerance=2e-5,
    )


def l2_heap_step_(case: Case, device: torch.device) -> Contest:
    s = case.sharedness

    def ours(b):
        ops.l2_heap_step_(b.delta, b.x_adv, b.x, b.grad, s, L2_STEP, L2_EPS)
        return b.delta, b.x_adv

    def eager(b):
        delta = eager_l2_step(b.delta, b.grad if s == 1 else eager_sum(b.grad, s))
        return delta, eager_apply(b.x, delta, s)

    def eager_out(b):
        eager_l2_step_out(b.delta, b.grad if s == 1 else eager_sum_out(b.grad, s, b.total))
        return b.delta, eager_apply_out(b.x, b.delta, s, b.x_adv)

    def compiled(b):
        delta, x_adv = eager(b)
        return b.delta.copy_(delta), b.x_adv.copy_(x_adv)

    return Contest(
        partial(heap_buffers, case, device, "delta x_adv x grad total"),
        ("grad", "x", "x_adv", "delta", "delta"),
        {"ours": ours, "eager": eager, "eager_out": eager_out, "compiled": compiled},
        tolerance=2e-5 if case.dtype == "fp32" else 4e-3,
    )


def loss_buffers(case: Case, device: torch.device) -> SimpleNamespace:
    classes, pixels = case.shape[1], (case.shape[0], *case.shape[2:])
    target = torch.randint(classes, pixels, device=device)
    target[torch.rand(pixels, device=device) < 0.1] = VOID
    logits = case.empty(device).random_(-128, 128).div_(32)
    return SimpleNamespace(logits=logits, target=target, loss=torch.empty(pixels, device=device))


def eager_loss(logits, target, cap):
    log_p = logits.float().log_softmax(1)
    plain = F.nll_loss(log_p, target, ignore_index=VOID, reduction="none")
    smoothed = (1 - SMOOTHING) * plain - SMOOTHING * log_p.mean(1) * (target != VOID)
    return torch.where(plain > cap, cap, smoothed)


def median_cap(case: Case) -> float:
    """Caps about half of these random pixels."""
    return math.log(case.shape[1]) + 2


def loss(case: Case, device: torch.device) -> Contest:
    cap, options = median_cap(case), {"ignore_index": VOID, "label_smoothing": SMOOTHING}

    def eager(b):
        return eager_loss(b.logits, b.target, cap)

    def ours(b):
        return ops.capped_cross_entropy(b.logits, b.target, cap, **options)

    return Contest(
        partial(loss_buffers, case, device),
        ("logits", "target", "loss"),
        {"ours": ours, "eager": eager, "compiled": eager},
        tolerance=1e-4,
    )


def loss_with_grad(case: Case, device: torch.device) -> Contest:
    cap, options = median_cap(case), {"ignore_index": VOID, "label_smoothing": SMOOTHING}

    def ours(b):
        return ops.capped_cross_entropy_with_grad(b.logits, b.target, cap, **options)

    def eager(b):
        logits = b.logits.detach().requires_grad_()
        value = eager_loss(logits, b.target, cap)
        return value.detach(), *torch.autograd.grad(value.sum(), logits)

    def total(logits, target):
        value = eager_loss(logits, target, cap)
        return value.sum(), value

    def compiled(b):  # one graph, so that the compiler may fuse forward and backward
        grad, value = torch.func.grad(total, has_aux=True)(b.logits, b.target)
        return value, grad

    return Contest(
        partial(loss_buffers, case, device),
        ("logits", "logits", "target", "loss"),
        {"ours": ours, "eager": eager, "compiled": compiled},
        tolerance=1e-4 if case.dtype == "fp32" else 8e-3,
    )


CONTESTS = {
    make.__name__: make
    for make in (
        *(heap_sum, heap_apply, sign_step_, linf_clip_, heap_step_),
        *(l2_clip_, l2_step_, l2_heap_step_),
        *(loss, loss_with_grad),
    )
}
