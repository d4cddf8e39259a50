"""The comparisons. Each yields rows, one for each piece of work and contender."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

import sat_ext

from . import baselines
from .ablation import PARTS
from .baselines import Tuning, tunings
from .measure import convolution_gflop, measure, strength, timed
from .workloads import Setup, Work

Rows = Iterator[dict]
Contenders = dict[str, Callable[[], Callable]]
"""By name, what makes the function to time. One at a time is alive."""


def our_attack(work: Work, **options) -> Callable:
    adversary = sat_ext.HeapAdversary(
        work.model(), work.eps, work.sharedness, work.steps, cap=work.cap, **options
    )
    return partial(adversary, work.x, work.y)


def plain_attack(work: Work, tuning: Tuning) -> Callable:
    attack = partial(baselines.heap_attack, tuning.prepare(work.model()), tuning, work)
    return partial(tuning.replayed(attack), work.x, work.y)


def compare(setup: Setup, work: Work, contenders: Contenders, count_flops: bool = False) -> Rows:
    for name, make in contenders.items():
        torch.compiler.reset()
        attack = make()
        slow = name in ("stock", "ART", "torchattacks", "fast=False", "no bfloat16")
        row, x_adv = measure(attack, setup.device, setup.pick(1 if slow else 3, 10))
        row |= strength(work, x_adv)
        if execution := getattr(getattr(attack, "func", None), "execution", None):
            row["path"] = str(execution)
            if count_flops:
                row["GFLOP/s"] = (
                    1e3 * convolution_gflop(_uncaptured(setup, work, attack)) / row["ms"]
                )
        del attack
        yield {"work": str(work), "contender": name, **row}


def _uncaptured(setup: Setup, work: Work, attack: Callable) -> Callable:
    """A replayed graph runs no Python, so on a GPU take the call that captures a new one."""
    if setup.device.type == "cuda":
        (attack := our_attack(work))()
    return attack


def adversary(setup: Setup) -> Rows:
    for work in setup.paper():
        plain = {name: partial(plain_attack, work, t) for name, t in tunings(setup, work).items()}
        yield from compare(setup, work, plain | {"ours": partial(our_attack, work)}, True)


def libraries(setup: Setup) -> Rows:
    work = replace(setup.resnet20(1), cap=None)
    ours = {"ours": partial(our_attack, work)}
    yield from compare(setup, work, baselines.library_attacks(work) | ours)


def untuned(setup: Setup) -> Rows:
    for work in setup.untuned():
        tuned = partial(plain_attack, work, Tuning(bf16=True))
        yield from compare(setup, work, {"tuned": tuned, "ours": partial(our_attack, work)})


def ablation(setup: Setup) -> Rows:
    dense = next(work for work in setup.untuned() if work.name.startswith("DenseNet"))
    gpu_parts = [part for part in PARTS if part not in ("no chunks", "no skipping past the cap")]
    plan = [
        (setup.resnet20(64), setup.pick([part for part in PARTS if part != "no graph"], gpu_parts)),
        (setup.resnet20(1), setup.pick(["ours", "no skipping past the cap"], [])),
        (setup.fcn(), ["ours", "no layer kernels", "no early heap sum"]),
        (dense, ["ours", "no layer kernels", "no early heap sum"]),
    ]
    work = plan[0][0]
    yield from compare(setup, work, {"fast=False": partial(our_attack, work, fast=False)})
    for work, parts in plan:
        for part in parts:
            with ExitStack() as patches:
                for change in PARTS[part]():
                    patches.enter_context(change)
                rows = list(compare(setup, work, {part: partial(our_attack, work)}))
            yield from rows


def training_step(work: Work, tuning: Tuning, ours: bool) -> Callable:
    model = tuning.prepare(work.model()).train()
    # The update costs the same at a rate of 0, and every call then meets the same weights.
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    criterion = sat_ext.SharedAdversarialLoss(
        model, work.eps, work.sharedness, 0.7, steps=work.steps, cap=work.cap
    )

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        if ours:
            with tuning.autocast(x):
                loss = criterion(tuning.lay_out(x), y)
        else:
            loss = baselines.shared_loss(model, tuning, work, x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return partial(tuning.replayed(step), work.x, work.y)


def training(setup: Setup) -> Rows:
    for work in setup.paper():
        steps = {name: (tuning, False) for name, tuning in tunings(setup, work).items()}
        steps["ours, fp32 defender"] = Tuning(), True
        steps["ours"] = Tuning(bf16=True), True
        if setup.device.type == "cuda":
            steps["ours, graph"] = Tuning(bf16=True, graph=True), True
        for name, (tuning, ours) in steps.items():
            torch.compiler.reset()
            repeats = setup.pick(2 if tuning.bf16 else 1, 10)
            row, loss = measure(training_step(work, tuning, ours), setup.device, repeats)
            yield {"work": str(work), "contender": name, **row, "loss": loss.item()}


def strengths(setup: Setup) -> Rows:
    for weights in setup.weights:
        for sharedness, levels in {"hardened": ((1, 2), (64, 24))}.get(weights, ((1, 1), (64, 8))):
            # The images of a heap succeed or fail together, so a fair figure needs many heaps.
            count = setup.pick(256 if sharedness == 1 else 1024, 8192)
            work = setup.resnet20(sharedness, weights, count, levels / 255)
            for name, fast in (("fast=False", False), ("ours", True)):
                torch.manual_seed(0)
                attack = our_attack(work, fast=fast).func
                x_adv = torch.cat(list(map(attack, work.x.split(64), work.y.split(64))))
                yield {"work": f"{work}, ε {levels}", "contender": name, **strength(work, x_adv)}


def search(setup: Setup) -> Rows:
    work, fit = setup.resnet20(1, count=512), setup.cifar("train", 5000)
    test = work.x, work.y
    if work.cap is None:  # Random weights get everything wrong, so take their word for the labels.
        fit, test = (
            (x, torch.cat([work.model()(part).argmax(1) for part in x.split(128)]))
            for x, _ in (fit, test)
        )

    def ours(model: torch.nn.Module) -> float | None:
        return sat_ext.universal_robustness(model, fit, test, method="spgd").eps

    for name, tuning in reversed((tunings(setup, work) | {"ours": None}).items()):
        torch.compiler.reset()
        if tuning is None:  # Its preparation is counted; the others' is not.
            run = partial(ours, work.model())
        else:
            (run := baselines.paper_search(work.model(), tuning, fit, test))(halvings=1, steps=4)
        torch.manual_seed(0)
        seconds, eps = timed(run, setup.device)
        yield {
            "work": work.name,
            "contender": name,
            "ms": 1e3 * seconds,
            "ε_uni": eps and 255 * eps,
        }


SECTIONS = {
    "adversary": adversary,
    "libraries": libraries,
    "untuned": untuned,
    "training": training,
    "ablation": ablation,
    "strength": strengths,
    "search": search,
}
