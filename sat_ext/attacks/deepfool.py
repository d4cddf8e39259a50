"""The first universal attack (Moosavi-Dezfooli et al. 2017), on a batch of images at a time."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat_ext.accelerator import Network
from sat_ext.attacks.method import Hints, Method
from sat_ext.attacks.problem import Problem
from sat_ext.threats import Ball

_CHECKED_IMAGES = 1024
_STREAMED_PASS = 10_000
_GRADIENT_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class DeepFool(Method):
    """For each image not yet fooled, add the shortest step that fools it, and project.

    The published attack takes one image at a time. Here the steps of a batch are found together,
    from the same perturbation, and summed; `batch_size=1` takes them in turn.
    """

    name: ClassVar[str] = "deepfool"
    scale_free: ClassVar[bool] = True
    needs_classifier: ClassVar[bool] = True
    counts: ClassVar = {"passes": 1, "batch_size": 1, "candidates": 2, "iterations": 1}

    rate: float = 0.8
    """Stop once this share of the fitting images is fooled; more, if a search needs more."""
    passes: int = 5
    """Or after this many passes over them, with the best perturbation that was checked."""
    batch_size: int = 32
    candidates: int = 10
    """How many of an image's top classes are looked at, its own included."""
    iterations: int = 10
    overshoot: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 < self.rate <= 1 and self.overshoot >= 0):
            raise ValueError("rate must lie in (0, 1], and overshoot must not be negative")

    def fit(self, problem: Problem, ball: Ball, hints: Hints) -> Tensor:
        rate = max(self.rate, hints.goal + (1 - hints.goal) / 5) if hints.goal else self.rate
        sample, accelerator = problem.sample, problem.pgd.accelerator
        with accelerator.ready(sample) as network:
            boundaries = _Boundaries(problem, network)
            return self._search(boundaries, ball, rate) if ball.radius.any() else ball.zeros()

    def _search(self, boundaries: "_Boundaries", ball: Ball, rate: float) -> Tensor:
        problem, ranks, delta = boundaries.problem, boundaries.problem.ranks, ball.zeros()
        images = problem.batches.source.count or _STREAMED_PASS
        images = int(ranks.broadcast(torch.tensor(images, device=delta.device)))
        fitting = _GRADIENT_ELEMENTS // (delta.numel() * self.candidates)
        batch = max(min(self.batch_size // ranks.world, fitting, images), 1)
        per_pass, checked = math.ceil(images / batch), min(images, _CHECKED_IMAGES)
        limit = problem.gradients + (self.budget or math.inf)

        best, best_rate, recent = ball.zeros(), -1.0, 0.0
        for done in range(1, self.passes * per_pass + 1):
            x, logits, held = boundaries.under(delta, *problem.batches.draw(batch))
            classes = logits[held].topk(min(self.candidates, logits.shape[1])).indices
            steps, gradients = self._steps(boundaries, x[held].to(delta.dtype), classes)
            delta += ranks.sum(steps.sum(0, keepdim=True))
            ball.project_(delta)

            counts = torch.tensor([gradients, len(steps)], device=delta.device)
            gradients, unfooled = ranks.sum(counts).tolist()
            problem.pgd.gradients += gradients // ranks.world
            # The batches show for free when a proper check is worth its cost.
            fooled = 1 - unfooled / (batch * ranks.world)
            recent += (fooled - recent) * min(batch * ranks.world / 64, 1)
            spent = problem.gradients >= limit
            if recent >= rate or done % per_pass == 0 or spent:
                recent = boundaries.fooled(delta, checked)
                if recent > best_rate:
                    best, best_rate = delta.clone(), recent
                if recent >= rate or spent:
                    problem.cut_short |= recent < rate
                    break
        return best

    def _steps(self, boundaries: "_Boundaries", x: Tensor, classes: Tensor) -> tuple[Tensor, int]:
        """Each image's step out of `classes[:, 0]`, zero if none was found, and their cost."""
        steps, gradients = torch.zeros_like(x), 0
        active = torch.arange(len(x), device=x.device)
        for _ in range(self.iterations):
            if len(active) == 0:
                break
            own = classes[active]
            steps[active] += (1 + self.overshoot) * boundaries.nearest((x + steps)[active], own)
            gradients += own[:, 1:].numel()
            logits = boundaries.logits((x + steps)[active])
            # A tie counts as crossed, since no step leads on from it and bf16 has many.
            others = logits.scatter(1, own[:, :1], -math.inf).amax(1)
            active = active[~(others >= logits.gather(1, own[:, :1])[:, 0])]
        steps[active] = 0
        return steps, gradients


class _Boundaries:
    """The model's decision boundaries, as seen by a perturbation that keeps to the mask."""

    def __init__(self, problem: Problem, network: Network) -> None:
        self.problem, self._network = problem, network

    def logits(self, x: Tensor) -> Tensor:
        return self._linear(self._network.output(x))

    def under(self, delta: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The images under `delta`, their logits, and which are not yet fooled."""
        logits = self.logits(x := self.problem.ball.apply(x, delta, len(x)))
        task = self.problem.task
        return x, logits, task.success(logits, y) < task.count(logits, y)

    def fooled(self, delta: Tensor, images: int) -> float:
        """The share that `delta` fools among this many fitting images of each rank."""
        batches, ranks = self.problem.batches.sweep(images), self.problem.ranks
        held = torch.stack([self.under(delta, x, y)[2].sum() for x, y in batches]).sum()
        return 1 - float(ranks.sum(held)) / (images * ranks.world)

    def nearest(self, x: Tensor, classes: Tensor) -> Tensor:
        """The l2 step to the nearest linearised boundary between `classes[:, 0]` and another."""
        rivals = classes.shape[1] - 1
        gaps = x.new_zeros(len(x) * rivals, 1)  # Not a list: a pass may be taken twice.

        def objective(logits: Tensor, noted: Tensor, own: Tensor, rival: Tensor) -> Any:
            logits = self._linear(logits)
            gap = logits.gather(1, rival) - logits.gather(1, own)
            noted.copy_(gap.detach())
            return gap, torch.ones_like(gap)

        # One copy of an image for each rival, so that a single pass gives all the normals.
        copies, own = (t.repeat_interleave(rivals, 0) for t in (x, classes[:, :1]))
        per_copy = gaps, own, classes[:, 1:].reshape(-1, 1)
        normals, _ = self._network.gradient(copies, per_copy, objective)
        normals = self.problem.ball.scaled(normals.to(x.dtype))  # Lengths are in pixel units.
        lengths = torch.linalg.vector_norm(normals, dim=tuple(range(1, x.ndim)))
        distances = (gaps[:, 0].abs() / lengths).nan_to_num(math.inf, math.inf)
        distance, rival = distances.view(len(x), rivals).min(1)
        rows = torch.arange(len(x), device=x.device) * rivals + rival
        scale = (distance / lengths[rows]).view(-1, *[1] * (x.ndim - 1))
        step = self.problem.ball.scaled(normals[rows] * scale)
        return step.nan_to_num(0, 0, 0)  # No gradient, no step.

    def _linear(self, output: Tensor) -> Tensor:
        output = output.flatten(1).to(self.problem.ball.radius.dtype)
        softmax = getattr(self.problem.margin, "probabilities", False)
        return output.clamp_min(1e-37).log() if softmax else output
