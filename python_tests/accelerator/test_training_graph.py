"""Whatever a model's Python does, training with a `TrainingGraph` equals training without one."""

import cProfile
import itertools
import logging
import os
import random
import sys
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from sat_ext.accelerator import Replayer, TrainingGraph, capture
from sat_ext.accelerator.fingerprint import Fingerprint

STEPS = 10
LOG = []
CALLS = 0


class Net(nn.Module):
    """Multiplies its output by `factor(self)`, in training mode only."""

    def __init__(self, factor=lambda _: 1.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        self.factor, self.n, self.host_count = factor, 0, torch.zeros(())
        self.counter, self.recent, self.rng = itertools.count(), deque(), np.random.default_rng(0)
        self.deep = SimpleNamespace(a=[[[[[{"b": SimpleNamespace(value=1.0)}]]]]])
        self.register_buffer("device_count", torch.zeros(()))

    def forward(self, x):
        return self.body(x) * (self.factor(self) if self.training else 1)


def train(factor, graph, between=lambda model, step: None):
    """The losses, the final state and what the Python left behind; and the graph."""
    global CALLS
    CALLS = 0
    LOG.clear(), random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = Net(factor).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True)

    def update(x):
        loss = (model(x) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return (loss.detach(),)

    step = TrainingGraph(update, model.buffers, model) if graph else update
    losses = []
    for index in range(STEPS):
        between(model, index)
        losses.append(step(torch.randn(8, 4).cuda())[0])
    return (losses, model.state_dict(), model.n, len(LOG), CALLS), step


def assert_same_as_eager(factor, *between):
    expected, _ = train(factor, False, *between)
    found, graph = train(factor, True, *between)
    torch.testing.assert_close(found, expected)
    return graph


def late_counter(model):
    model.n += 1
    return 2.0 if model.n > 6 else 1.0


def global_counter(_):
    global CALLS
    CALLS += 1
    return 1.0


def through_data(model):
    model.host_count.data += 0.1
    return model.host_count


def tensor_hook(model):
    one = model.body[0].bias.sum() * 0 + 1
    one.register_hook(lambda _: LOG.append(1))
    return one


class Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 0 + 1

    @staticmethod
    def backward(ctx, grad):
        LOG.append(1)
        return grad * 0


EFFECTS = {
    "a counter that matters late": (late_counter, "changes itself"),
    "a global counter": (global_counter, "changes itself"),
    "a global list": (lambda _: LOG.append(1) or 1.0, "changes itself"),
    "a deque": (lambda m: m.recent.append(1) or len(m.recent) / 5, "changes itself"),
    "an iterator": (lambda m: next(m.counter) / 5, "changes itself"),
    "a count in a host tensor": (through_data, "changes itself"),
    "a backward pass": (lambda m: Noting.apply(m.body[0].bias.sum()), "changes itself"),
    "Python's generator": (lambda _: random.random(), "random numbers"),
    "numpy's generator": (lambda _: np.random.rand(), "random numbers"),
    "torch's generator": (lambda _: torch.rand(()), "random numbers"),
    "a generator of its own": (lambda m: m.rng.random(), "changes itself"),
    "a tensor hook": (tensor_hook, "calls torch.register_hook"),
    "printing": (lambda _: print(end="") or 1.0, "calls builtins.print"),
    "writing": (lambda _: sys.__stdout__.write("") + 1.0, "calls io.write"),
    "logging": (lambda _: logging.getLogger("net").debug("step") or 1.0, "calls logging."),
    "the clock": (lambda _: float(time.time() > 0), "calls time.time"),
    "the environment": (lambda _: float(os.environ.get("NO_SUCH_FACTOR", 1)), "calls os."),
    "a branch on the device": (lambda m: 2.0 if m.device_count.add_(1) > 6 else 1.0, ""),
}


@pytest.mark.cuda
@pytest.mark.parametrize("effect", EFFECTS)
def test_python_with_an_effect_runs_at_every_step(effect):
    factor, reason = EFFECTS[effect]
    graph = assert_same_as_eager(factor)
    assert not graph.replayed and reason in graph.reason


@pytest.mark.cuda
@pytest.mark.parametrize(
    "factor",
    [
        lambda m: m.device_count.add_(0.1) * 1,
        lambda m: vars(m).setdefault("cache", 2.0),
        lambda m: setattr(m, "sizes", [len(m.body), 2]) or 1.0,
    ],
)
def test_python_without_one_is_replayed(factor):
    graph = assert_same_as_eager(factor)
    assert graph.graphs and graph.reason is None


def note(*_):
    LOG.append(1)


def reads_much(model):
    if model.n:
        late_counter(model)
    return model.deep.a[0][0][0][0][0]["b"].value * (1 + CALLS)


CHANGES = {
    "module hook": lambda m: m.body[1].register_forward_hook(note),
    "backward hook": lambda m: m.body[1].register_full_backward_hook(note),
    "tensor hook": lambda m: m.body[0].weight.register_hook(note),
    "accumulation hook": lambda m: m.body[0].weight.register_post_accumulate_grad_hook(note),
    "global hook": lambda _: nn.modules.module.register_module_forward_hook(note),
    "a counter that starts": lambda m: setattr(m, "n", 4),
    "a deep value": lambda m: setattr(m.deep.a[0][0][0][0][0]["b"], "value", 3.0),
    "a global": global_counter,
    "dropout's rate": lambda m: setattr(m.body[2], "p", 0.6),
    "frozen statistics": lambda m: m.body[1].eval(),
    "a frozen weight": lambda m: m.body[0].weight.requires_grad_(False),
}


@pytest.mark.cuda
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect_at_once(change):
    made = []

    def between(model, index):
        if index == 4:
            made.append(CHANGES[change](model))
        if index == STEPS - 1 and "hook" in change:
            made.pop().remove()

    graph = assert_same_as_eager(reads_much, between)
    assert graph.replayed and (bool(graph.graphs) != ("hook" in change or "counter" in change))


@pytest.mark.cuda
def test_a_step_that_runs_out_beside_a_graph_is_taken_back_and_again(monkeypatch):
    idle, x = Replayer(lambda x: (x + 1,)), torch.zeros(1).cuda()

    def between(model, index):
        if index in (0, 5):
            model.n += 1  # The next step is an eager one.
            idle(x), idle(x)

    def backward(loss, real=torch.Tensor.backward):
        if idle.graphs:  # By now the statistics have moved and dropout has drawn.
            raise torch.OutOfMemoryError("CUDA out of memory")
        real(loss)

    expected, _ = train(lambda _: 1.0, False)
    monkeypatch.setattr(torch.Tensor, "backward", backward)
    found, graph = train(lambda _: 1.0, True, between)
    torch.testing.assert_close(found[:2], expected[:2])
    assert idle._evictions == 2 and graph.graphs


@pytest.mark.cuda
def test_a_step_that_fits_only_outside_a_graph_goes_on(monkeypatch):
    def backward(loss, real=torch.Tensor.backward):
        if capture.is_capturing(loss):
            raise torch.OutOfMemoryError("CUDA out of memory")
        real(loss)

    monkeypatch.setattr(torch.Tensor, "backward", backward)
    graph = assert_same_as_eager(lambda _: 1.0)
    assert not graph.replayed and "too little memory" in graph.reason


def test_watching_a_model_leaves_a_profiler_running():
    with cProfile.Profile() as profile:
        with Fingerprint(Net()).testing():
            pass
        note()
    assert note.__code__ in [entry.code for entry in profile.getstats()]
