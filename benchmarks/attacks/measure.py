"""Time, memory, arithmetic and strength."""

import ctypes
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F

from sat_ext.accelerator.frozen import layers
from sat_ext.runtime.model import infer
from sat_ext.tasks.logits import logits_of

from .workloads import Work


def timed(run: Callable, device: torch.device) -> tuple[float, object]:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = run()
    wait()
    return time.perf_counter() - start, result


def measure(run: Callable, device: torch.device, repeats: int) -> tuple[dict, object]:
    """The first call's result, time and peak memory, and the median time of later calls."""
    peak = _watch_memory(device)
    torch.manual_seed(0)
    first, result = timed(run, device)
    for _ in range(3 * (device.type == "cuda")):  # Graphs are captured by a later call.
        run()
    row = {"first call s": first, "peak MB": peak()}
    times = [timed(run, device)[0] for _ in range(repeats)]
    return {"ms": 1e3 * statistics.median(times), **row}, result


def _watch_memory(device: torch.device) -> Callable[[], float | None]:
    """Returns a function that tells how far memory has since risen, at most."""
    gc.collect()
    if device.type == "cuda":  # Reserved, since a graph's pool is not counted as allocated.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_reserved()
        return lambda: (torch.cuda.max_memory_reserved() - start) / 2**20
    if sys.platform != "linux":
        return lambda: None

    def resident_peak() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start = resident_peak()
    return lambda: resident_peak() - start


def strength(work: Work, x_adv: Tensor) -> dict:
    """Judged by the model itself, in float32."""
    model = work.model()
    logits = torch.cat([infer(model, part, logits_of) for part in x_adv.split(64)])
    return {
        "loss": F.cross_entropy(logits, work.y).item(),
        "error %": 100 * (logits.argmax(1) != work.y).float().mean().item(),
    }


def peak_gflops(device: torch.device, dtype: torch.dtype) -> float:
    """The best that the libraries reach on a large product or a large convolution."""
    side, images = (2048, 32) if device.type == "cpu" else (8192, 1024)
    a, weight, x = (
        torch.randn(shape, device=device, dtype=dtype)
        for shape in ((side, side), (256, 3, 3, 256), (images, 16, 16, 256))
    )
    weight, x = weight.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2)
    jobs = [(lambda: a @ a, side**3), (lambda: F.conv2d(x, weight), images * 196 * weight.numel())]
    return max(2e-9 * products / timed(job, device)[0] for job, products in jobs * 6)


def convolution_gflop(attack: Callable[[], object]) -> float:
    """What the frozen convolutions of a new adversary's second call really compute."""
    products, make = [], layers.convolution

    def counting(weight: Tensor, *rest):
        kernel, each = make(weight, *rest), weight[0].numel()
        forward, backward = kernel.forward, kernel.backward

        def counted(y: Tensor) -> Tensor:
            products.append(y.numel() * each)
            return y

        kernel.forward = lambda *arguments: counted(forward(*arguments))
        kernel.backward = lambda grad, image: backward(counted(grad), image)
        return kernel

    with patch.object(layers, "convolution", counting):
        attack()
    return 2e-9 * sum(products)
