"""The smallest radius at which one perturbation fools a model on held-out data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from sat_ext.attacks import Hints, Method, Perturbation, Problem
from sat_ext.attacks.method import as_method
from sat_ext.attacks.universal import NO_GRADIENT, NOISE_WINS, as_perturbation
from sat_ext.data.digests import digests
from sat_ext.data.sources import Data, Source
from sat_ext.evaluation import search
from sat_ext.evaluation.scores import Scores, require_above_chance
from sat_ext.evaluation.scoring import RANDOM, Scorer
from sat_ext.registry import NORMS
from sat_ext.runtime.model import unwrap
from sat_ext.runtime.pixels import PixelSpace, Statistic
from sat_ext.tasks import Task, as_task
from sat_ext.threats import Threat

_IDLE_ELEMENTS = 1 << 18
_STREAMED_BATCHES = 16
_WHOLE_SAMPLERS = ("SequentialSampler", "RandomSampler")
_NO_TEST_LABELS = "The test data has no labels, so success is a changed prediction, not an error."


@dataclass(frozen=True)
class Trial:
    """One radius: the perturbation chosen on the fitting data, and its held-out scores."""

    perturbation: Perturbation
    scores: Scores

    @property
    def eps(self) -> float:
        return self.perturbation.eps


@dataclass(frozen=True)
class Robustness:
    """An upper bound on a model's universal robustness, with its proof."""

    eps: float | None
    """The radius in pixel units: 0 if the clean data meets the rate; None if no radius did."""
    rate: float
    perturbation: Perturbation
    """The one that proves `eps`; if there is none, the strongest found."""
    scores: Scores
    noise: Scores
    """The control: random noise of the perturbation's size."""
    clean: Scores = field(repr=False)
    curve: tuple[Trial, ...] = field(repr=False)
    """Every radius tried, smallest first."""
    reliable: bool
    """False if the gradients look unusable, so that the true radius may be far smaller."""
    notes: tuple[str, ...]


def universal_robustness(
    model: nn.Module,
    fit_data: Data,
    test_data: Data,
    rate: float | None = None,
    *,
    norm: str | type[Threat] = "linf",
    task: Task | None = None,
    method: str | Method = "portfolio",
    budget: int | None = None,
    target: Any = None,
    mask: Tensor | None = None,
    bounds: Sequence[float] = (0.0, 1.0),
    mean: Statistic = None,
    std: Statistic = None,
    ignore_index: int | None = None,
    across_ranks: bool = False,
    fast: bool = True,
    allow_chance: bool = False,
    progress: Callable[[Trial], None] | None = None,
) -> Robustness:
    """Search for the smallest radius at which a universal perturbation succeeds at `rate`.

    Perturbations are fitted and chosen on `fit_data`; `test_data` sees one for each radius. Success
    is an error, agreement with `target` if there is one, or without labels a changed prediction.
    The default method has a search that recovers from an unlucky run. The others get the paper's:
    ten halvings of the pixel range.

    Args:
        rate: The success to reach; by default the task's `goal`: 0.75, or 0.95 for dense labels.
        norm: `linf` or `l2`, or a subclass of `Threat`.
        budget: The input gradients for each radius.
        allow_chance: Measure a model whose clean accuracy is that of guessing. By default that is
            an error, since it mostly means that the model or the data was loaded wrongly.
        progress: Called after each radius.

    The other arguments are those of `universal_attack`.
    """
    if rate is not None and not 0 < rate <= 1:
        raise ValueError(f"rate must be a fraction above 0 and at most 1, not {rate}")
    method = as_method(method, budget)
    task, space = as_task(task, ignore_index, unwrap(model)), PixelSpace.of(bounds, mean, std)
    threat = (NORMS.find(norm) if isinstance(norm, str) else norm)(0.0, mask)
    problem = Problem(
        model, fit_data, threat, task, space, target=target, across_ranks=across_ranks, fast=fast
    )
    method.check(problem)
    scorer = Scorer(model, test_data, task, space, across_ranks)
    scorer.source.keep()
    _require_apart(problem, scorer.source, same=_same_images(fit_data, test_data))
    trials = _Trials(problem, method, scorer, rate or problem.task.goal, progress)
    return trials.conclude(allow_chance)


class _Trials:
    def __init__(
        self,
        problem: Problem,
        method: Method,
        scorer: Scorer,
        rate: float,
        progress: Callable[[Trial], None] | None,
    ) -> None:
        self.problem, self.method, self.scorer = problem, method, scorer
        self.rate, self.progress = rate, progress
        self.tried: list[Trial] = []
        self._unit_deltas: dict[float, Tensor] = {}

    def conclude(self, allow_chance: bool) -> Robustness:
        problem = self.problem
        span = problem.threat.largest(problem.space, problem.sample.shape[1:])
        clean = self._score(problem.ball.zeros(), 0.0, self.method.name)
        if not allow_chance:
            require_above_chance(clean.scores)
        if self._succeeds(clean):
            met = f"The rate of {self.rate:.0%} is met with no perturbation at all."
            return self._result(clean, clean, clean, None, met)

        doubt = None if problem.has_gradients(self.method.scale_free) else NO_GRADIENT
        if self.method.warm_starts:
            search.persistent(self._attack, span)
        else:
            search.bisect(self._attack, span, _depth(problem, self.method))
        best = self._best()
        noise = self._noise(best.eps if self._succeeds(best) else span)
        if self._succeeds(noise):
            doubt = doubt or NOISE_WINS
            self.tried.append(noise)
            search.bisect(self._noise_succeeds, noise.eps)
        elif doubt:
            self.tried.append(noise)
        best = self._best()
        if best.perturbation.method == "noise":
            noise = best
        elif noise.eps != best.eps:
            noise = self._noise(best.eps)
        note = None
        if not self._succeeds(best):
            note = (
                f"The rate of {self.rate:.0%} was not reached at any radius; "
                f"the most was {best.scores.success_rate:.1%}."
            )
        return self._result(best, noise, clean, doubt, note)

    def _attack(self, radii: list[float]) -> list[bool]:
        deltas = self.method.fit(self.problem, self.problem.balls(radii), self._hints(radii[0]))
        trials = []
        for delta, eps in zip(deltas.split(1), radii, strict=True):
            self._unit_deltas[eps] = delta / eps
            trials.append(self._score(delta, eps, self.method.name))
            if self.progress:
                self.progress(trials[-1])
        self.tried += trials
        return [self._succeeds(trial) for trial in trials]

    def _hints(self, eps: float) -> Hints:
        """The results at the nearest radius above and below, whatever they scored.

        If the one above fell well short, it may have been unlucky and would pass its luck on. The
        smallest success is then offered too.
        """
        below = sorted(radius for radius in self._unit_deltas if radius < eps)[-1:]
        above = sorted(radius for radius in self._unit_deltas if radius > eps)[:1]
        short = self.rate - (1 - self.rate) / 5
        unlucky = any(t.eps in above and t.scores.success_rate < short for t in self.tried)
        if unlucky and self._succeeds(best := self._best()):
            above.append(best.eps)
        starts = [self._unit_deltas[radius] * eps for radius in below + above]
        return Hints(torch.cat(starts) if starts else None, self.rate)

    def _noise(self, eps: float) -> Trial:
        return self._score(self.problem.noise(self.problem.balls([eps])), eps, "noise")

    def _noise_succeeds(self, radii: list[float]) -> list[bool]:
        trials = [self._noise(eps) for eps in radii]
        self.tried += filter(self._succeeds, trials)
        return [self._succeeds(trial) for trial in trials]

    def _score(self, delta: Tensor, eps: float, method: str) -> Trial:
        perturbation = as_perturbation(self.problem, delta, eps, method)
        scores = self.scorer(perturbation)
        return Trial(replace(perturbation, scores=scores.to_json()), scores)

    def _succeeds(self, trial: Trial) -> bool:
        return trial.scores.success_rate >= self.rate

    def _best(self) -> Trial:
        successes = sorted(filter(self._succeeds, self.tried), key=lambda trial: trial.eps)
        return successes[0] if successes else max(self.tried, key=lambda t: t.scores.success_rate)

    def _result(
        self, best: Trial, noise: Trial, clean: Trial, doubt: str | None, note: str | None
    ) -> Robustness:
        notes = (*filter(None, (doubt, note)), *best.perturbation.notes)
        unsaid = self.problem.target is None and not self.problem.batches.predicts_labels
        if unsaid and not self.scorer.source.labelled:
            notes += (_NO_TEST_LABELS,)
        notes += (RANDOM,) * bool(self.scorer.draws.noticed)
        perturbation = replace(
            best.perturbation,
            reliable=doubt is None,
            notes=notes,
            evaluations=self.problem.gradients,
            execution=self.problem.pgd.accelerator.execution,
        )
        curve = (trial for trial in self.tried if trial.perturbation.method != "noise")
        return Robustness(
            eps=best.eps if self._succeeds(best) else None,
            rate=self.rate,
            perturbation=perturbation,
            scores=best.scores,
            noise=noise.scores,
            clean=clean.scores,
            curve=tuple(sorted(curve, key=lambda trial: trial.eps)),
            reliable=doubt is None,
            notes=notes,
        )


def _depth(problem: Problem, method: Method) -> int:
    """How many halvings to make at once. Two, as three radii, if one would leave a GPU idle."""
    small = 16 * problem.sample[0].numel() <= _IDLE_ELEMENTS
    return 2 if method.many_radii and small and not problem.sample.is_cpu else 1


def _same_images(fit_data: Data, test_data: Data) -> bool:
    """Random transforms would hide from any digest that two loaders read the same images."""
    if not (isinstance(fit_data, DataLoader) and isinstance(test_data, DataLoader)):
        return fit_data is test_data
    whole = (type(data.sampler).__name__ in _WHOLE_SAMPLERS for data in (fit_data, test_data))
    return fit_data is test_data or (fit_data.dataset is test_data.dataset and all(whole))


def _require_apart(problem: Problem, test: Source, same: bool) -> None:
    """Refuse test data that is largely fitting data, before any work is spent on it.

    Fewer repeats, as real data sets have, are left out of each score once they have been fitted on.
    """

    def known(source: Source, batches: int | None) -> Tensor:
        own = [digests(x, problem.space) for x, _ in islice(source.batches(), batches)]
        # An image may be fitted on one rank and scored on another.
        return problem.ranks.gather(torch.cat(own).cpu())

    problem.space.check_images(test.example)
    fit = problem.batches.source
    seen, tested = known(fit, None if fit.count else _STREAMED_BATCHES), known(test, None)
    repeated = len(tested) if same else int(torch.isin(tested, seen).sum())
    if repeated > (len(tested) if fit.count else min(len(tested), len(seen))) / 10:
        raise ValueError(
            f"{repeated} of {len(tested)} test images are also in the fitting data: a universal "
            "perturbation must be scored on images that it was not fitted to"
        )
