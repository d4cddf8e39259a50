"""Everything that the commands measure of one model, as its entry in `results.json`."""

import io
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sat_ext.attacks.method import Method, as_method
from sat_ext.attacks.notes import FEW_TEST_IMAGES, NO_GRADIENT, reliable
from sat_ext.attacks.perturbation import Perturbation
from sat_ext.attacks.universal import universal_attack
from sat_ext.data import Split, Splits
from sat_ext.data.digests import digests
from sat_ext.data.sources import Source
from sat_ext.data.splits import as_pixels
from sat_ext.evaluation.ladder import NoGradient, pgd_accuracy, risk_ladder
from sat_ext.evaluation.outputs import model_id
from sat_ext.evaluation.robustness import Robustness, Trial, universal_robustness
from sat_ext.evaluation.scores import Scores, require_above_chance
from sat_ext.evaluation.scoring import RANDOM, Scorer, evaluate
from sat_ext.evaluation.unseen import unseen
from sat_ext.examples import EXAMPLES_FILE, Examples
from sat_ext.files import write_file
from sat_ext.records import results
from sat_ext.records.results import Entry
from sat_ext.records.tensors import checksum
from sat_ext.registry import NORMS
from sat_ext.runtime import meter, ranks
from sat_ext.runtime.model import infer, unwrap
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.tasks import Classification, Segmentation, as_task
from sat_ext.tasks.logits import fit_to_labels, logits_of

PERTURBATION_FILE = "perturbation.safetensors"
_SHOWN_RADII = 5
_PGD_STEPS = 20
_CLEAN, _ATTACK, _ANALYSES, _CONTROL = "scoring", "attacking", "analysing", "scoring noise"


@dataclass(frozen=True)
class Plan:
    """What to measure. With neither `eps` nor `perturbation`, the smallest radius is sought."""

    eps: float | None = None
    """Attack at this one radius."""
    perturbation: Perturbation | None = None
    """Score this one on the test images that it was not fitted on, and fit none."""
    rate: float | None = None
    method: str | Method = "portfolio"
    budget: int | None = None
    target: int | Tensor | None = None
    mask: Tensor | None = None
    test_images: int | None = None
    """To score perturbations on: 2,000, or 100 with dense labels. Clean accuracy uses all."""
    analyses: bool = True
    """Whether to add the risk ladder and the accuracy under per-image PGD."""
    seed: int = 0
    fast: bool = True
    norm: str = "linf"
    allow_chance: bool = True
    """False refuses a model whose clean accuracy is that of guessing."""
    names: dict[str, str | None] = field(default_factory=dict)
    """The attack's `name`, and what the user called its `target` and `mask`, for the results."""

    def identity(self, data: Splits) -> dict[str, Any]:
        """All that decides a search, in the terms in which results store it."""
        method = as_method(self.method, self.budget)
        facts = vars(self) | asdict(method) | {"method": method.name}
        del facts["names"], facts["allow_chance"]
        facts["perturbation"] = self.perturbation and self.perturbation.delta
        named = {
            f"attack {k}": checksum([v]) if torch.is_tensor(v) else v for k, v in facts.items()
        }
        return named | {"goal": self.rate or (Segmentation if data.dense else Classification).goal}


def assess(
    model: nn.Module,
    data: Splits,
    plan: Plan = Plan(),
    *,
    out: Path | None = None,
    progress: Callable[[Trial], None] | None = None,
) -> Entry:
    """Attack `model` on the training split, and score it on the test split.

    `out` gets the perturbation, a picture of it and the examples. `progress` is told each trial of
    a search. Under `torch.distributed` every rank makes the same call.
    """
    data = unseen(data, getattr(model, "provenance", None))
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    with torch.random.fork_rng(range(torch.cuda.device_count()) if on_gpu else []):
        torch.manual_seed(plan.seed + ranks.rank())
        return _Assessment(model, data, plan, progress).run(out)


def _not_fitted_on(test: Split, perturbation: Perturbation | None) -> Split:
    """A saved perturbation may come from a time when the data was divided differently."""
    if perturbation is None or perturbation.fitted_on is None:
        return test
    batches = Source(test, torch.device("cpu")).batches()
    tested = torch.cat([digests(x, PixelSpace()) for x, _ in batches])
    seen = torch.isin(tested, perturbation.fitted_on.cpu())
    if seen.all():
        raise ValueError("the perturbation was fitted on every test image: score it on others")
    return test.subset((~seen).nonzero()[:, 0]) if seen.any() else test


def _judged(trial: Trial) -> Trial:
    """With the doubt that too few test images cast, in place of any that earlier ones did."""
    was = trial.perturbation
    notes = [note for note in was.notes if note != FEW_TEST_IMAGES]
    sound = was.reliable or (FEW_TEST_IMAGES in was.notes and reliable(notes))
    conclusive = trial.scores.conclusive
    notes += [FEW_TEST_IMAGES] * (not conclusive)
    return Trial(replace(was, notes=tuple(notes), reliable=sound and conclusive), trial.scores)


class _Analyses:
    """The ladder and PGD attack every image many times, so large images get a shorter form."""

    def __init__(self, test: Split, dense: bool) -> None:
        fitting = max((1 << 22) // math.prod(test.shape), 2)
        self.batch_size = min(1 << fitting.bit_length() - 1, 4 if dense else 64)
        self.few = test.spread(self.batch_size * ranks.world_size() * (2 if fitting > 128 else 1))
        self.steps = 10 if fitting >= 64 or dense else 5
        each = self.batch_size.bit_length() * (self.steps + meter.FORWARD) + _PGD_STEPS
        self.work = len(self.few) * each / ranks.world_size()

    def __call__(self, model: nn.Module, found: Perturbation, **common: Any) -> dict[str, Any]:
        few, size = self.few, self.batch_size
        rungs = risk_ladder(model, few, found, batch_size=size, steps=self.steps, **common)
        both = {"eps": found.eps, "images": len(few)}
        ladder = [{"sharedness": sharedness, "rate": rate} for sharedness, rate in rungs.items()]
        accuracy = pgd_accuracy(model, few, threat=found.threat, steps=_PGD_STEPS, **common)
        return {"ladder": both | {"rungs": ladder}, "pgd": both | {"accuracy": accuracy}}


class _Assessment:
    def __init__(
        self,
        model: nn.Module,
        data: Splits,
        plan: Plan,
        progress: Callable[[Trial], None] | None,
    ) -> None:
        self.model, self.data, self.plan, self.progress = model, data, plan, progress
        test = _not_fitted_on(data.test, plan.perturbation)
        self.left_out = len(data.test) - len(test)
        self.test = test.spread(plan.test_images or (100 if data.dense else 2000))
        self.scorer = Scorer(
            model, self.test, as_task(None, None, unwrap(model)), across_ranks=True
        )
        self.method = as_method(plan.method, plan.budget)
        self.searches = plan.perturbation is None and plan.eps is None
        self.common: dict[str, Any] = {"across_ranks": True, "fast": plan.fast}
        self.attack: dict[str, Any] = self.common | {
            "method": plan.method,
            "budget": plan.budget,
            "target": plan.target,
            "mask": plan.mask,
        }

    def run(self, out: Path | None) -> Entry:
        plan, analyses = self.plan, _Analyses(self.test, self.data.dense)
        image = meter.FORWARD / ranks.world_size()
        points = 1 if not self.searches else 4 if self.method.finds_radius else 11
        stages = {
            _CLEAN: image * len(self.data.test),
            _ATTACK: image * len(self.test) if plan.perturbation else None,  # It will say itself.
            _ANALYSES: analyses.work if plan.analyses else 0,
            _CONTROL: image * len(self.test) * points,
        }
        with meter.job(stages) as job:
            return self._measure(job, analyses, out)

    def _measure(self, job: meter.Meter, analyses: _Analyses, out: Path | None) -> Entry:
        plan, whole = self.plan, len(self.test) == len(self.data.test)
        clean: Scores | None = None
        if not whole:
            clean = evaluate(self.model, self.data.test, across_ranks=True)
        elif not self.searches or plan.target is not None:  # Or the search makes this very pass.
            self.scorer.source.keep()
            clean = self.scorer()
        if clean and not plan.allow_chance:
            require_above_chance(clean)

        job.begin(_ATTACK)
        started = time.monotonic()
        entry: dict[str, Any] = {"eps_uni": None}
        found = self._search(plan.allow_chance or bool(clean)) if self.searches else None
        self.scorer.source.keep()
        if found:
            best, curve = Trial(found.perturbation, found.scores), list(found.curve)
            entry = {"eps_uni": found.eps, "eps_uni_interval": found.interval, "rate": found.rate}
            unperturbed = found.clean
        else:
            given = plan.perturbation
            best = _judged(self._scored(given) if given else self._fitted(plan.eps or 0))
            curve, nothing = [best], replace(best.perturbation, delta=best.perturbation.delta * 0)
            same = whole and nothing.target is None
            unperturbed = clean if clean and same else self.scorer(replace(nothing, eps=0.0))
        clean = clean or unperturbed
        seconds, perturbation = time.monotonic() - started, best.perturbation
        if out is not None and ranks.rank() == 0:  # Before anything else can fail.
            perturbation.save(out / PERTURBATION_FILE)

        if plan.analyses and best.eps > 0 and NO_GRADIENT not in perturbation.notes:
            # At the radius that was sought the ladder would be full from its first rung.
            analysed = self._at_half(found.eps or best.eps, curve) if found else best
            job.begin(_ANALYSES)
            with suppress(NoGradient):
                entry |= analyses(self.model, analysed.perturbation, **self.common)
        curve.sort(key=lambda trial: trial.eps)

        job.begin(_CONTROL)
        points = [self._point(trial) for trial in curve]
        notes = list(perturbation.notes)
        if self.scorer.draws.noticed and RANDOM not in notes:
            notes.append(RANDOM)
        if plan.analyses and best.eps > 0 and "ladder" not in entry:
            notes.append("The analyses were skipped: they need usable gradients.")
        if self.left_out:
            notes.append(f"Left out {self.left_out:,} test images that it had been fitted on.")
        aim = [t for t in (perturbation.target, perturbation.threat.mask) if t is not None]
        asked = self.method.name
        attack = results.Attack(
            name=perturbation.method if plan.perturbation else plan.names.get("name") or asked,
            method=perturbation.method,
            eps=best.eps,
            unit=perturbation.threat.unit,
            targeted=perturbation.target is not None,
            target=plan.names.get("target"),
            mask=plan.names.get("mask"),
            aim=f"{checksum(aim):08x}",
            reliable=perturbation.reliable,
            notes=notes,
            evaluations=perturbation.evaluations,
            execution=str(perturbation.execution) if perturbation.execution else None,
            seconds=round(seconds, 2),
            scores=results.Scores(**best.scores.to_json()),
            clean=results.Scores(**unperturbed.to_json()),
            noise_rate=found.noise.success_rate if found else points[0].noise_rate,
            curve=points,
        )
        if out is not None and ranks.rank() == 0:
            self._examples(best, curve).save(out / EXAMPLES_FILE)
            write_file(out / "perturbation.png", _picture(perturbation))
        if self.data.dense:
            entry |= {"mean_iou": clean.mean_iou, "class_iou": clean.class_iou}
        return Entry(id=model_id(self.model), accuracy=clean.accuracy, attack=attack, **entry)

    def _search(self, allow_chance: bool) -> Robustness:
        return universal_robustness(
            self.model,
            self.data.train,
            self.test,
            self.plan.rate,
            norm=self.plan.norm,
            allow_chance=allow_chance,
            progress=self.progress,
            **self.attack,
        )

    def _at_half(self, eps: float, curve: list[Trial]) -> Trial:
        """An attack at about half the radius. A method that finds the radius has made one."""
        if self.method.finds_radius:
            return min(curve, key=lambda trial: abs(trial.eps - eps / 2))
        curve.append(self._fitted(eps / 2))
        return curve[-1]

    def _fitted(self, eps: float) -> Trial:
        threat = NORMS.find(self.plan.norm)(eps)
        found = universal_attack(self.model, self.data.train, threat=threat, **self.attack)
        return self._scored(found)

    def _scored(self, perturbation: Perturbation) -> Trial:
        scores = self.scorer(perturbation)
        return Trial(replace(perturbation, scores=scores.to_json()), scores)

    def _point(self, trial: Trial) -> results.Point:
        rate, interval = trial.scores.success_rate, list(trial.scores.interval)
        noise = self._noise_rate(trial.perturbation)
        return results.Point(eps=trial.eps, rate=rate, interval=interval, noise_rate=noise)

    def _noise_rate(self, like: Perturbation) -> float:
        """One pattern of signs at every radius, so that the control's curve is smooth."""
        return self.scorer.success_rate(like.like_noise(self.plan.seed))

    def _examples(self, best: Trial, curve: list[Trial]) -> Examples:
        few = self.test.spread(3 if self.data.dense else 8)
        images, labels = map(torch.stack, zip(*map(few.read, range(len(few))), strict=True))
        perturbation = best.perturbation.to("cpu")
        perturbed = perturbation(images)
        size = images.shape[2:] if self.data.dense else ()

        def predicted(pixels: Tensor) -> Any:
            logits = fit_to_labels(infer(self.model, as_pixels(pixels), logits_of), size)
            return logits.argmax(1).int().cpu().numpy()

        # The saved perturbation stands for its own radius and for the finer one just below it.
        tried = [best, *(t for t in curve if not 0.9 * best.eps < t.eps <= best.eps)]
        if len(tried) > _SHOWN_RADII:  # They crowd around the result, so take spread-out ones.
            wanted = [best.eps * 2.0**power for power in range(2 - _SHOWN_RADII, 2)]
            tried = [min(tried, key=lambda t: abs(t.eps - eps)) for eps in wanted]
        shown = {trial.eps: trial for trial in sorted(tried, key=lambda trial: trial.eps)}
        target = perturbation.target
        return Examples(
            images=_as_bytes(images),
            perturbed=_as_bytes(perturbed),
            clean_predictions=predicted(images),
            predictions=predicted(perturbed),
            delta=perturbation.delta.half().numpy(),
            radii=np.array(list(shown)),
            deltas=torch.stack([t.perturbation.delta.cpu() for t in shown.values()]).half().numpy(),
            labels=labels.int().numpy() if self.data.labelled else None,
            target=None if target is None else target.int().numpy(),
        )


def _as_bytes(images: Tensor) -> Any:
    return (as_pixels(images) * 255).round().byte().numpy()


def _picture(perturbation: Perturbation) -> bytes:
    """A PNG of the perturbation on mid-grey: not amplified, and small ones enlarged."""
    from PIL import Image

    channels, height, width = perturbation.delta.shape
    grey = torch.full((channels, height, width), 128, dtype=torch.uint8, device="cpu")
    pixels = perturbation(grey)[: 3 if channels >= 3 else 1].permute(1, 2, 0).squeeze(2)
    zoom = max(256 // max(height, width), 1)
    image = Image.fromarray(pixels.numpy())
    buffer = io.BytesIO()
    image.resize((width * zoom, height * zoom), Image.Resampling.NEAREST).save(buffer, "png")
    return buffer.getvalue()
