"""Checks that a case's contenders agree, then times them in turns."""

import copy
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from itertools import cycle, islice

import torch

from .cases import Case
from .contenders import CONTESTS, Contest

ROTATION_BYTES = 256 * 2**20  # several times the last cache of current CPUs and GPUs
MAX_SETS = 1024
TURN_SECONDS = 0.004
ROUNDS = 7


def check_agreement(case: Case, contest: Contest, contenders: dict, buffers) -> None:
    def results(function):
        result = function(copy.deepcopy(buffers))
        return result if isinstance(result, tuple) else (result,)

    expected = results(contenders["ours"])
    for name in contenders.keys() - {"ours"}:
        for actual, wanted in zip(results(contenders[name]), expected, strict=True):
            if torch.equal(actual, wanted):
                continue
            # Where there is rounding, it puts a pixel in a million on the other side of the cap.
            allowed = 1e-5 * wanted.numel() if contest.tolerance else 0
            wrong = (~((actual - wanted).abs_() <= contest.tolerance)).count_nonzero()
            if wrong > allowed:
                raise AssertionError(f"{case}: {name} differs from ours in {wrong} elements")


def seconds(run: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def microseconds(turns: dict[str, tuple[Callable, int]], device: torch.device) -> dict[str, float]:
    """The median time of a call. Contenders alternate, so that a slow spell hits them all."""
    times = {name: [] for name in turns}
    for _ in range(ROUNDS):
        for name, (turn, calls) in turns.items():
            if len(times[name]) < 3 or times[name][-1] * calls < 0.03:  # three of the slow ones
                times[name].append(seconds(turn, device) / calls)
    return {name: round(1e6 * statistics.median(values), 2) for name, values in times.items()}


def as_called(function: Callable, rotation, device: torch.device) -> tuple[Callable, int]:
    def turn():
        for buffers in islice(rotation, calls):
            function(buffers)

    calls = 1
    calls = math.ceil(TURN_SECONDS / seconds(turn, device))
    return turn, calls


def as_graph(function: Callable, sets: list) -> tuple[Callable, int]:
    """Replaying a graph leaves out Python and the launches."""
    calls = max(len(sets), 20)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for buffers in islice(cycle(sets), calls):
            function(buffers)
    return graph.replay, calls


def measure(case: Case, device: torch.device, with_compile: bool) -> dict:
    torch.manual_seed(0)
    torch.compiler.reset()
    contest = CONTESTS[case.op](case, device)
    contenders = dict(contest.contenders)
    compiled = contenders.pop("compiled")
    if with_compile:
        contenders["compiled"] = torch.compile(compiled, fullgraph=True, dynamic=False)
    first = contest.buffers()
    check_agreement(case, contest, contenders, first)

    moved = sum(getattr(first, name).nbytes for name in contest.moved)
    touched = sum(getattr(first, name).nbytes for name in set(contest.moved))
    count = min(math.ceil(ROTATION_BYTES / touched), MAX_SETS)
    sets = [first] + [copy.deepcopy(first) for _ in range(count - 1)]
    for buffers in sets:
        buffers.source, buffers.copy = torch.ones(2, moved // 8, device=device)
    contenders["copy"] = lambda b: b.copy.copy_(b.source)

    rotation = cycle(sets)
    turns = {name: as_called(f, rotation, device) for name, f in contenders.items()}
    row = {**asdict(case), "bytes": moved, "us": microseconds(turns, device)}
    if device.type == "cuda":
        graphed = {"copy", "ours", "ours_out", "compiled"} & contenders.keys()
        row["device_us"] = microseconds({n: as_graph(contenders[n], sets) for n in graphed}, device)
    return row
