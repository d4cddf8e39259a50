"""Passes fit the card, and running out of memory costs time but never a result."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from sat_ext import HeapAdversary, universal_attack
from sat_ext.accelerator import Replayer, TrainingGraph, in_passes, selection

MIB = 2**20


def cramped(function, most, error=None):
    """`function`, as on a device whose memory holds passes of `most` images."""

    def limited(x, *rest):
        if len(x) > most:
            raise error or torch.OutOfMemoryError("out of memory")
        return function(x, *rest)

    return limited


def test_a_batch_is_halved_until_it_fits(device):
    x, y = torch.rand(11, 2, device=device), torch.arange(11, device=device)
    found = in_passes(cramped(lambda x, y: {"sum": x.sum(1) + y, "none": None}, 3), x, y)
    torch.testing.assert_close(found, {"sum": x.sum(1) + y, "none": None})
    assert in_passes(torch.neg, x[:0]).shape == (0, 2)
    with pytest.raises(torch.OutOfMemoryError):
        in_passes(cramped(torch.neg, 0), x)


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "FIND was unable to find an engine to execute this computation",
    ],
)
def test_a_library_may_run_out_in_its_own_words(words):
    x = torch.rand(5)
    assert torch.equal(in_passes(cramped(torch.neg, 2, RuntimeError(words)), x), -x)
    with pytest.raises(RuntimeError, match="another"):
        in_passes(cramped(torch.neg, 2, RuntimeError("another fault")), x)


def test_an_attack_goes_on_where_only_small_passes_have_an_engine(gpu):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)).cuda()
    x, y = torch.rand(12, 3, 4, 4).cuda(), torch.arange(12).cuda() % 3
    whole, parts = (HeapAdversary(model, 0.1, 1, random_start=False) for _ in range(2))
    expected = whole(x, y)
    with gpu.missing_engines(lambda _, images, __: len(images) > 3):
        for _ in range(3):
            assert (parts(x, y) != expected).float().mean() < 0.01
    assert parts.execution == replace(whole.execution, graph=True)


@pytest.mark.cuda
def test_idle_graphs_go_before_a_pass_shrinks():
    idle, x, sizes = Replayer(lambda x: (x + 1,)), torch.zeros(8).cuda(), []

    def function(x):
        sizes.append(len(x))
        return cramped(torch.neg, 0 if idle.graphs else 8)(x)

    idle(x), idle(x)
    in_passes(function, x)
    assert sizes == [8, 8] and not idle.graphs


@pytest.mark.parametrize("fast", [True, False])
def test_smaller_passes_give_the_same_attack(device, monkeypatch, fast):
    monkeypatch.setattr(selection, "fast_dtype", lambda device: torch.float32)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)).to(device)
    x, y = torch.rand(14, 3, 4, 4, device=device), torch.arange(14, device=device) % 3
    whole, parts = (HeapAdversary(model, 0.1, 6, random_start=False, fast=fast) for _ in range(2))
    expected = whole(x, y)
    monkeypatch.setattr(nn.functional, "linear", cramped(nn.functional.linear, 2))
    for _ in range(3):
        assert (parts(x, y) != expected).float().mean() < 0.01


def wide_model():
    """It keeps 4 MiB of float32 activations for an image of 64 x 64."""
    layers = [m for c in (3, 64, 64, 64) for m in (nn.Conv2d(c, 64, 1), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).cuda()


def attack_in(gpu, adversary, free, counts):
    """How often the card ran out."""
    before = torch.cuda.memory_stats()["num_ooms"]
    with gpu.free_memory(free):
        if adversary.execution is None:  # The check needs real arithmetic.
            adversary(torch.rand(2, 3, 64, 64).cuda(), torch.arange(2).cuda())
        with gpu.dry():
            for count in counts:
                x = torch.empty(count, 3, 64, 64, device="cuda")
                assert adversary(x, x.new_zeros(count, dtype=torch.long)).shape == x.shape
    return torch.cuda.memory_stats()["num_ooms"] - before


@pytest.fixture
def adversary(gpu, monkeypatch):
    monkeypatch.setattr("sat_ext.runtime.pixels.PixelSpace.check_images", lambda *_: None)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return lambda **options: HeapAdversary(wide_model(), 0.1, 4, 1, **options)


def test_passes_are_sized_so_that_several_shapes_fit(gpu, adversary):
    attack = adversary()
    with gpu.counting() as counts:
        assert attack_in(gpu, attack, 800 * MIB, [512, 512, 512, 480, 480, 512]) == 0
    assert counts.replays >= 2


def test_an_attack_goes_on_when_the_card_fills_up(gpu, adversary):
    attack = adversary()
    assert attack_in(gpu, attack, 4000 * MIB, [256, 256]) == 0
    assert attack_in(gpu, attack, 200 * MIB, [1024, 1024, 256]) > 0


def test_a_larger_batch_takes_the_memory_of_an_earlier_graph(gpu, adversary):
    attack = adversary()
    assert attack_in(gpu, attack, 4000 * MIB, [256, 256]) == 0
    assert attack_in(gpu, attack, 120 * MIB, [1024]) > 0  # Not even its copies fit at first.


def test_the_model_as_it_is_finds_a_pass_that_fits(gpu, adversary):
    attack = adversary(fast=False)
    assert attack_in(gpu, attack, 300 * MIB, [256]) > 0
    assert attack_in(gpu, attack, 300 * MIB, [256]) == 0


def test_a_graph_leaves_room_for_the_callers_training_pass(gpu):
    def attack(x):
        return (x + x.new_empty(200 * MIB // 4)[:1].zero_(),)

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    replayer, x = Replayer(attack, leave_room=True), torch.zeros(1).cuda()
    with gpu.free_memory(500 * MIB):
        for _ in range(7):
            replayer(x)
            x.new_empty(400 * MIB // 4)
    assert "too little memory" in replayer.failure


def test_scoring_between_steps_takes_the_training_graphs_memory(gpu):
    total, x = torch.zeros(1).cuda(), torch.ones(1).cuda()

    def large(x):
        return x + x.new_empty(300 * MIB // 4)[:1].zero_()

    step = TrainingGraph(lambda x: (total.add_(large(x)) * 1,), lambda: [total])
    torch.cuda.empty_cache()
    with gpu.free_memory(500 * MIB):
        for _ in range(5):
            for _ in range(6):
                step(x)
            assert in_passes(large, x).item() == 1
    assert total.item() == 30 and step.replayed and "too little memory" in step.reason


def test_a_step_whose_first_graph_does_not_fit_says_so(gpu):
    def step(x):
        size = 900 if torch.cuda.is_current_stream_capturing() else 1
        return (x * 1 + x.new_empty(size * MIB // 4)[:1].zero_(),)

    graph, x = TrainingGraph(step, list), torch.ones(1).cuda()
    with gpu.free_memory(500 * MIB):
        assert graph(x)[0].item() == 1 and "too few steps" in graph.reason
        assert graph(x)[0].item() == 1 and "too little memory" in graph.reason


def test_deepfool_goes_on_after_a_backward_pass_ran_out(device):
    class Cramped(nn.Linear):
        def forward(self, x):
            if x.requires_grad:
                x.register_hook(cramped(torch.clone, self.most))
            return super().forward(x.flatten(1))

    model, x, found = Cramped(48, 4).to(device), torch.rand(16, 3, 4, 4), []
    for model.most in (1000, 8):
        torch.manual_seed(0)
        found.append(universal_attack(model, x, 0.1, method="deepfool", fast=False).delta)
    torch.testing.assert_close(*found)
