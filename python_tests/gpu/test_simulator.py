"""The simulated GPU itself. Tests marked only `cuda` state rules that a real card must keep too."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

pytestmark = [pytest.mark.cuda, pytest.mark.t4]


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


def output_and_gradients(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    y = y[0] if isinstance(y, tuple) else y
    return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


IMAGES, SEQUENCES = (3, 4, 7, 6), (5, 3, 4)
LAYERS = {
    "convolution": (lambda: nn.Conv2d(4, 6, 3, 2, 1), IMAGES),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, 2, 2, 2, groups=4), IMAGES),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGES),
    "one-dimensional": (lambda: nn.Conv1d(3, 2, 2), SEQUENCES),
    "batch norm": (lambda: nn.BatchNorm2d(4), IMAGES),
    "group norm": (lambda: nn.GroupNorm(2, 4), IMAGES),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), SEQUENCES),
    "lstm": (lambda: nn.LSTM(4, 5, 2, bidirectional=True), SEQUENCES),
    "gru": (lambda: nn.GRU(4, 5), SEQUENCES),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_layers_compute_what_the_cpu_does(name, dtype):
    make, shape = LAYERS[name]
    layer, x = make().to(dtype), torch.randn(shape).to(dtype)
    expected = output_and_gradients(copy.deepcopy(layer).double(), x.double())
    found = output_and_gradients(layer.cuda(), x.cuda())
    for value, truth in zip(found, expected, strict=True):
        tolerance = 32 * torch.finfo(dtype).eps * max(truth.abs().max().item(), 1)
        assert value.dtype == dtype
        assert_close(value.cpu().double(), truth, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: x.round().unique(return_counts=True),
        lambda x: x.repeat_interleave((x > 0).long() + 1),
        lambda x: x.sort(),
        lambda x: x.median(),
        lambda x: x.prod(),
        lambda x: F.one_hot(x.abs().long()),
    ],
)
def test_results_that_depend_on_values(function):
    x = torch.randn(9)
    assert_close(function(x.cuda()), function(x), check_device=False)


def test_a_graph_runs_only_when_replayed_and_reads_its_inputs_anew():
    x, pinned = torch.zeros(3, device="cuda"), torch.ones(3).pin_memory()
    graph, _ = captured(lambda: x.add_(pinned.to("cuda", non_blocking=True)))
    assert x.tolist() == [0, 0, 0]
    for value, total in [(2, 2), (5, 7)]:
        pinned.fill_(value)
        graph.replay()
        assert x.tolist() == [total] * 3


def test_random_numbers_follow_the_generator_eagerly_and_in_a_graph():
    def draw():
        return torch.cat([torch.rand(4, device="cuda"), F.dropout(torch.ones(64, device="cuda"))])

    graph, drawn = captured(draw)
    state, cpu_state = torch.cuda.get_rng_state(), torch.get_rng_state()
    eager = [draw(), draw()]
    assert not torch.equal(*eager)
    torch.cuda.set_rng_state(state)
    for expected in eager:
        graph.replay()
        assert torch.equal(drawn, expected)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_tensors_on_different_devices_are_refused():
    x = torch.ones(1, 1, 2, 2)
    others = [x] + [x.cuda(index) for index in range(1, torch.cuda.device_count())]
    for other in others:
        for function in (torch.add, torch.matmul, F.conv2d):
            with pytest.raises(RuntimeError, match=r"same"):
                function(x.cuda(0), other)


def test_cudnn_has_no_backward_pass_for_a_recurrent_layer_in_eval_mode():
    layer, x = nn.LSTM(4, 5).cuda(), torch.randn(SEQUENCES, device="cuda")
    expected = output_and_gradients(layer, x)
    with pytest.raises(RuntimeError, match="can only be called in training mode"):
        output_and_gradients(layer.eval(), x)
    with torch.backends.cudnn.flags(enabled=False):
        assert_close(output_and_gradients(layer, x), expected, rtol=0, atol=1e-2)


def test_cudnn_convolves_bfloat16_only_from_ampere_on():
    x = torch.ones(1, 8, 1, 1, dtype=torch.bfloat16, device="cuda")
    fused = x, x, None, (1, 1), (0, 0), (1, 1), 1
    assert F.conv2d(x, x).item() == 8  # Torch has a slow kernel of its own.
    if torch.cuda.get_device_capability() >= (8, 0):
        assert torch.cudnn_convolution_relu(*fused).item() == 8
    else:
        with pytest.raises(RuntimeError, match="engine"):
            torch.cudnn_convolution_relu(*fused)


def test_a_label_out_of_range_is_a_device_side_assert(gpu):
    with pytest.raises(RuntimeError, match="device-side assert"):
        F.cross_entropy(torch.ones(1, 2, device="cuda"), torch.tensor([2], device="cuda"))


def test_a_replay_on_freed_memory_is_an_error(gpu):
    x = torch.ones(2**23, device="cuda")
    graph, _ = captured(x.sum)
    del x
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


def test_counts(gpu):
    x = torch.ones(3, device="cuda")
    with gpu.counting() as whole:
        with gpu.counting() as recording:
            graph, y = captured(lambda: x.exp().neg())
        with gpu.counting() as running:
            graph.replay()
            graph.replay()
            y.exp().cpu()
    assert (recording.captures, recording.captured, recording.replays) == (1, 2, 0)
    assert (running.launches, running.replays, running.replayed) == (1, 2, 4)
    assert (running.waits, running.downloads, running.uploads) == (1, 1, 0)
    assert [site.partition(":")[0] for site in running.wait_sites] == [__name__]
    assert (whole.operators["aten::exp"], whole.operators["aten::neg"]) == (2, 1)


def test_a_dry_run_keeps_the_counts_and_the_memory(gpu):
    layer = nn.Sequential(nn.Conv2d(4, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).cuda()
    x = torch.rand(8, 4, 64, 64, device="cuda")

    def run():
        torch.cuda.reset_peak_memory_stats()
        with gpu.counting() as counts:
            largest = output_and_gradients(layer, x)[0].max().item()
        return largest, (counts.operators, counts.waits, torch.cuda.max_memory_allocated())

    largest, costs = run()
    with gpu.dry():
        assert largest > 0 and run() == (0, costs)


def test_a_dry_run_still_copies_labels_beside_images(gpu):
    batch = [torch.ones(8192, device="cuda"), torch.tensor([3, 1], device="cuda")]
    copies = [torch.zeros_like(tensor) for tensor in batch]
    with gpu.dry():
        torch._foreach_copy_(copies, batch)
    assert copies[1].tolist() == [3, 1] and not copies[0].any()


def test_memory_runs_out(gpu):
    with gpu.free_memory(2**30), gpu.counting() as counts:
        before = torch.cuda.memory_reserved()
        torch.empty(2**30, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**30 + 1, dtype=torch.uint8, device="cuda")
    assert counts.peak_bytes >= before + 2**30
    assert torch.empty(2**31, dtype=torch.uint8, device="cuda").nbytes == 2**31


def test_an_engine_can_be_taken_away(gpu):
    x = torch.ones(2, 2, 1, 1, device="cuda")
    with gpu.missing_engines(lambda operator, x, weight: len(x) > 1):
        assert F.conv2d(x[:1], x).tolist() == [[[[2]], [[2]]]]
        with pytest.raises(RuntimeError, match="unable to find an engine"):
            F.conv2d(x, x)


def test_a_child_process_gets_the_cards(gpu):
    program = "import torch; print(torch.cuda.get_device_name(), torch.ones(3).cuda().sum().item())"
    environment = os.environ | {"SIMULATED_CARDS": "a100,v100", "CUDA_VISIBLE_DEVICES": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed == "Simulated V100 3.0\n"
