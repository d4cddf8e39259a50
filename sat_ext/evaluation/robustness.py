"""The smallest radius at which one perturbation fools a model on held-out data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from sat_ext.attacks import Hints, Method, Perturbation, Problem, notes
from sat_ext.attacks.masking import suited
from sat_ext.attacks.method import as_method
from sat_ext.attacks.universal import as_perturbation, for_bytes
from sat_ext.data.sources import Data
from sat_ext.evaluation import search
from sat_ext.evaluation.overlap import require_apart, same_images
from sat_ext.evaluation.scores import Scores, require_above_chance
from sat_ext.evaluation.scoring import RANDOM, Scorer
from sat_ext.registry import NORMS
from sat_ext.runtime import meter
from sat_ext.runtime.model import unwrap
from sat_ext.runtime.pixels import PixelSpace, Statistic
from sat_ext.tasks import Task, as_task
from sat_ext.threats import Threat

_IDLE_ELEMENTS = 1 << 18
# The default attack's curve, in units of the radius that it found.
_CURVE = (0.5, 0.75, 1.25)
# A perturbation that needs this much more on test images has learnt the fitting images by heart.
_OVERFIT = 1.3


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
    interval: tuple[float | None, float | None]
    """95% confidence for `eps`, from the number of test images. None is an open end."""
    rate: float
    perturbation: Perturbation
    """The one that meets the rate, or else the strongest found. For 8-bit images it is made of
    whole grey levels, so that its scores hold for saved files. Its radius is `eps` rounded up."""
    scores: Scores
    noise: Scores
    """The control: random noise of the perturbation's size."""
    clean: Scores = field(repr=False)
    curve: tuple[Trial, ...] = field(repr=False)
    """An attack at each of several radii, `eps` among them, smallest first."""
    reliable: bool
    """False if the true radius may be far smaller, or is not known well. The notes say why."""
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

    Perturbations are fitted and chosen on `fit_data`, and `test_data` sets their scale. Success is
    an error, agreement with `target` if there is one, or without labels a changed prediction. The
    default method finds the radius in one run. The others get the paper's ten halvings.

    Args:
        rate: The success to reach; by default the task's `goal`: 0.75, or 0.95 for dense labels.
        norm: `linf` or `l2`, or a subclass of `Threat`.
        budget: The input gradients for the default method's one run, or for each halving.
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
    require_apart(problem, scorer.source, same=same_images(fit_data, test_data))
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
        """Real attacks, and noise where that did better."""
        self.scaled: list[Trial] = []
        """One perturbation at other scales than it was fitted for."""
        self.doubts: list[str] = []

    def conclude(self, allow_chance: bool) -> Robustness:
        problem, span = self.problem, self.problem.largest
        clean = self._score(problem.ball.zeros(), 0.0)
        if not allow_chance:
            require_above_chance(clean.scores)
        if self._succeeds(clean):
            met = f"The rate of {self.rate:.0%} is met with no perturbation at all."
            return self._result(clean, clean, clean, met)

        self.method, self.doubts = suited(problem, self.method)
        blind = not notes.reliable(self.doubts)
        meter.expect(self._work())
        if self.method.finds_radius:
            self._minimise()
        else:
            search.bisect(self._attack, span, _depth(problem, self.method))
        noise = self._noise(best.eps if self._succeeds(best := self._best()) else span)
        if self._succeeds(noise):
            self.doubts += [notes.NOISE_WINS] * notes.reliable(self.doubts)
            self.tried.append(noise)
            search.bisect(self._noise_succeeds, noise.eps)
        elif blind:
            self.tried.append(noise)
        if self._succeeds(best := self._best()):
            return self._result(best, noise, clean)
        most = best.scores.success_rate
        missed = (
            f"The rate of {self.rate:.0%} was not reached at any radius; the most was {most:.1%}."
        )
        return self._result(best, noise, clean, missed)

    def _work(self) -> float:
        """About what the search will take on this rank, in runs of the attack and in scorings."""
        runs, scorings = 1.15, 11.0
        if not self.method.finds_radius:
            depth = _depth(self.problem, self.method)
            scorings = 3 + (runs := 10 // depth * (2**depth - 1))
        attacking = runs * self.method.work(self.problem) / self.problem.ranks.world
        return attacking + scorings * meter.FORWARD * (self.scorer.source.size or 0)

    def _attack(self, radii: list[float], hints: Hints | None = None) -> list[bool]:
        ball = self.problem.balls(radii)
        deltas = self.method.fit(self.problem, ball, hints or Hints(goal=self.rate))
        for delta, eps in zip(deltas.split(1), radii, strict=True):
            self._add(self._score(delta, eps))
        return [self._succeeds(trial) for trial in self.tried[-len(radii) :]]

    def _minimise(self) -> None:
        direction, guess, state = self.method.minimise(self.problem, self.rate)
        found = self._scale(direction, guess)
        if self._succeeds(found) and found.eps > _OVERFIT * guess:
            self.doubts.append(notes.FEW_FITTING_IMAGES)
        for factor in _CURVE:
            if (eps := found.eps * factor) < self.problem.largest:
                self._attack([eps], Hints(direction * eps, state, self.rate))
        if (best := self._best()).eps < found.eps and self._succeeds(best):
            self._scale(self._delta(best) / best.eps, best.eps)

    def _scale(self, direction: Tensor, guess: float) -> Trial:
        """The perturbation at the smallest scale that meets the rate, or else at its best."""
        trials: list[Trial] = []

        def rate_at(eps: float) -> float:
            trials.append(self._score(direction * eps, eps))
            return trials[-1].scores.success_rate

        search.crossing(rate_at, self.rate, guess, self.problem.largest)
        self.scaled += trials
        self._add(found := self._best(trials))
        return found

    def _in_whole_levels(self, best: Trial) -> Trial | None:
        """The smallest form of a success that meets the rate in 8-bit files too."""
        problem, eps, level = self.problem, best.eps, self.problem.space.span / 255
        for _ in range(6):
            eps = min(problem.threat.sized(eps).for_bytes(level).eps, problem.largest)
            delta, method = self._delta(best) * (eps / best.eps), best.perturbation.method
            rounded = for_bytes(as_perturbation(problem, delta, eps, method))
            if rounded is None:
                return None
            if self._succeeds(trial := self._scored(rounded)):
                return trial
            eps *= 1.015
        return None

    def _noise(self, eps: float) -> Trial:
        return self._score(self.problem.noise(self.problem.balls([eps])), eps, "noise")

    def _noise_succeeds(self, radii: list[float]) -> list[bool]:
        trials = [self._noise(eps) for eps in radii]
        self.tried += filter(self._succeeds, trials)
        return [self._succeeds(trial) for trial in trials]

    def _add(self, trial: Trial) -> None:
        self.tried.append(trial)
        if self.progress:
            self.progress(trial)

    def _delta(self, trial: Trial) -> Tensor:
        return self.problem.space.to_tensor_units(trial.perturbation.delta[None])

    def _score(self, delta: Tensor, eps: float, method: str | None = None) -> Trial:
        return self._scored(as_perturbation(self.problem, delta, eps, method or self.method.name))

    def _scored(self, perturbation: Perturbation) -> Trial:
        scores = self.scorer(perturbation)
        return Trial(replace(perturbation, scores=scores.to_json()), scores)

    def _succeeds(self, trial: Trial) -> bool:
        return trial.scores.success_rate >= self.rate

    def _best(self, trials: list[Trial] | None = None) -> Trial:
        trials = trials or self.tried
        successes = sorted(filter(self._succeeds, trials), key=lambda trial: trial.eps)
        return successes[0] if successes else max(trials, key=lambda t: t.scores.success_rate)

    def _interval(self, clean: Trial, eps: float | None) -> tuple[float | None, float | None]:
        """Where the upper and the lower end of the rate's interval reach the rate."""
        trials = [clean, *self.tried, *self.scaled]
        low, high = (
            search.first_reaching(((t.eps, t.scores.interval[end]) for t in trials), self.rate)
            for end in (1, 0)
        )
        return low, high if high is None or eps is None else max(high, eps)

    def _result(self, best: Trial, noise: Trial, clean: Trial, *said: str) -> Robustness:
        problem, proof = self.problem, best
        eps = best.eps if self._succeeds(best) else None
        if eps and problem.space.holds_bytes(self.scorer.source.example):
            proof = self._in_whole_levels(best) or best
            said += (notes.NOT_FOR_BYTES,) * (proof is best)
        if best.perturbation.method == "noise":
            noise = proof
        elif noise.eps != proof.eps:
            noise = self._noise(proof.eps)
        predicts = problem.batches.predicts_labels
        facts = {
            notes.CUT_SHORT: problem.cut_short,
            notes.FEW_TEST_IMAGES: not best.scores.conclusive,
            notes.NO_LABELS: predicts,
            notes.NO_TEST_LABELS: not (predicts or self.scorer.source.labelled)
            and problem.target is None,
            RANDOM: self.scorer.draws.noticed,
        }
        said = (*self.doubts, *said, *(note for note, holds in facts.items() if holds))
        perturbation = replace(
            proof.perturbation,
            reliable=notes.reliable(said),
            notes=said,
            evaluations=problem.gradients,
            execution=problem.pgd.accelerator.execution,
        )
        curve = {t.eps: t for t in self.tried if t.perturbation.method != "noise"}
        return Robustness(
            eps=eps,
            interval=self._interval(clean, eps),
            rate=self.rate,
            perturbation=perturbation,
            scores=proof.scores,
            noise=noise.scores,
            clean=clean.scores,
            curve=tuple(curve[radius] for radius in sorted(curve)),
            reliable=perturbation.reliable,
            notes=said,
        )


def _depth(problem: Problem, method: Method) -> int:
    """How many halvings to make at once. Two, as three radii, if one would leave a GPU idle."""
    small = 16 * problem.sample[0].numel() <= _IDLE_ELEMENTS
    return 2 if method.many_radii and small and not problem.sample.is_cpu else 1
