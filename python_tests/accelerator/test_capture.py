"""`Replayer`: a graph gives what eager code gives, and a failed capture does no harm."""

import gc

import pytest
import torch
from torch import nn

from sat_ext import HeapAdversary
from sat_ext.accelerator import capture
from sat_ext.accelerator.capture import Replayer

pytestmark = pytest.mark.cuda


@pytest.fixture
def device():
    return torch.device("cuda", torch.cuda.device_count() - 1)


def test_every_call_takes_effect_once_and_keeps_its_result(device):
    total = torch.zeros(3, device=device)
    replayer = Replayer(lambda x, power: (total.add_(x**power) * 1,))
    inputs = [torch.full_like(total, value) for value in (1, 2, 3, 4)]
    results = [replayer(x, power=2)[0] for x in inputs]
    assert [result[0].item() for result in results] == [1, 5, 14, 30]
    assert [x[0].item() for x in inputs] == [1, 2, 3, 4]
    assert len(replayer.graphs) == 1


def test_each_shape_dtype_layout_and_setting_has_its_own_graph(device):
    replayer = Replayer(lambda x, power: (x**power,))
    x = torch.rand(3, 3, device=device)
    calls = [(x, 2), (x, 3), (x[:2], 2), (x.double(), 2), (x.T, 2)]
    for turn in range(3):
        for tensor, power in calls:
            assert torch.equal(replayer(tensor.add_(1), power=power)[0], tensor**power)
        assert len(replayer.graphs) == (len(calls) if turn else 0)  # A one-off is not captured.


def test_many_shapes_keep_few_graphs_and_the_busy_one_among_them(device):
    replayer, busy = Replayer(lambda x: (x + 1,)), torch.zeros(100, device=device)
    replayer(busy), replayer(busy)
    (graph,) = replayer.graphs
    for size in range(1, 40):
        for x in (*[torch.zeros(size, device=device)] * 2, busy):
            assert torch.equal(replayer(x)[0], x + 1)
    assert len(replayer.graphs) == capture._KEPT_SHAPES and graph in replayer.graphs


def test_a_replay_draws_the_random_numbers_of_eager_code(device):
    def draw(x):
        return (x + torch.rand_like(x), nn.functional.dropout(x))

    replayer, x, results = Replayer(draw), torch.ones(64, device=device), []
    for function in (replayer, draw):
        torch.manual_seed(3)
        results.append([(function(x), torch.randn_like(x)) for _ in range(4)])
    assert replayer.graphs
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_failed_capture_is_not_tried_again(device, monkeypatch):
    attempts = []

    def refuse(*_):
        attempts.append(1)
        raise RuntimeError("it waits for the device\nand more")

    monkeypatch.setattr(capture, "_record", refuse)
    total = torch.zeros(1, device=device)
    replayer = Replayer(lambda x: (total.add_(x) * 1,))
    assert [replayer(torch.ones_like(total))[0].item() for _ in range(4)] == [1, 2, 3, 4]
    assert (replayer.failure, replayer.graphs, attempts) == ("it waits for the device", [], [1])


def test_a_graph_outlives_the_others_of_its_stream(device):
    x = torch.ones(64, 2**16, device=device)  # So long a sum is split, in cuBLAS's workspace.
    kept, dropped = (Replayer(lambda x: (x @ x.T,)) for _ in range(2))
    for _ in range(2):
        kept(x), dropped(x)
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    assert kept(x)[0].eq(2**16).all() and kept.graphs


def small_model(device):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers).to(device)


def test_a_replayed_attack_follows_the_weights_radius_and_seed(device):
    model = small_model(device)
    replayed = HeapAdversary(model, 0.1, 2, cap=None)
    for turn in range(4):
        x, y = torch.rand(4, 3, 8, 8, device=device), torch.randint(8, (4,), device=device)
        model[0].weight.data.normal_()
        replayed.eps = 0.1 / (turn + 1)
        results = []
        for adversary in (replayed, HeapAdversary(model, replayed.eps, 2, cap=None)):
            torch.manual_seed(turn)
            results.append(adversary(x, y))
        assert (results[0] != results[1]).float().mean() < 0.01
        assert replayed.execution.graph == (turn > 0) and not adversary.execution.graph


@pytest.mark.parametrize("wait", [torch.Tensor.item, lambda _: torch.cuda.synchronize()])
def test_cuda_is_usable_after_a_failed_capture(device, wait):

    def function(x):
        wait(x.sum())
        return (x + 1,)

    failing, working = Replayer(function), Replayer(lambda x: (x + torch.rand_like(x),))
    x = torch.zeros(64, device=device)
    for _ in range(3):
        assert torch.equal(failing(x)[0], x + 1)
    assert "previous error" not in failing.failure
    assert not torch.cuda.is_current_stream_capturing()
    draws = [torch.rand_like(x), *(working(x)[0] for _ in range(3))]
    assert len({draw.sum().item() for draw in draws}) == 4 and working.graphs


def test_many_batch_sizes_do_not_grow_the_devices_memory(device):
    replayer, reserved = Replayer(lambda x: (x.new_empty(len(x), 2**18)[:, 0].zero_(),)), []
    for _ in range(3):
        for count in range(32, 20, -1):
            for _ in range(2):
                replayer(torch.ones(count, device=device))
        reserved.append(torch.cuda.memory_reserved(device))
    assert reserved[2] <= 1.1 * reserved[1]
