"""Everything that the commands measure of one model, as its entry in `results.json`."""

import io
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
from sat_ext.attacks.notes import NO_GRADIENT
from sat_ext.attacks.perturbation import Perturbation
from sat_ext.attacks.universal import universal_attack
from sat_ext.data import Split, Splits
from sat_ext.data.digests import digests
from sat_ext.data.sources import Source
from sat_ext.data.splits import as_pixels
from sat_ext.evaluation.ladder import NoGradient, pgd_accuracy, risk_ladder
from sat_ext.evaluation.outputs import model_id
from sat_ext.evaluation.robustness import Trial, universal_robustness
from sat_ext.evaluation.scores import require_above_chance
from sat_ext.evaluation.scoring import Scorer, evaluate
from sat_ext.evaluation.unseen import unseen
from sat_ext.examples import EXAMPLES_FILE, Examples
from sat_ext.files import write_file
from sat_ext.records import results
from sat_ext.records.results import Entry
from sat_ext.records.tensors import checksum
from sat_ext.registry import NORMS
from sat_ext.runtime import ranks
from sat_ext.runtime.model import infer
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.tasks import Classification, Segmentation
from sat_ext.tasks.logits import fit_to_labels, logits_of

PERTURBATION_FILE = "perturbation.safetensors"
_SHOWN_RADII = 5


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
    progress: Callable[[str, Trial | None], None] = lambda *_: None,
) -> Entry:
    """Attack `model` on the training split, and score it on the test split.

    `out` gets the perturbation, a picture of it and the examples. `progress` is told what begins,
    or which trial has ended. Under `torch.distributed` every rank makes the same call.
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


class _Assessment:
    def __init__(
        self,
        model: nn.Module,
        data: Splits,
        plan: Plan,
        progress: Callable[[str, Trial | None], None],
    ) -> None:
        self.model, self.data, self.plan, self.progress = model, data, plan, progress
        test = _not_fitted_on(data.test, plan.perturbation)
        self.left_out = len(data.test) - len(test)
        self.test = test.spread(plan.test_images or (100 if data.dense else 2000))
        self.scorer = Scorer(model, self.test, Classification(), across_ranks=True)
        self.common: dict[str, Any] = {"across_ranks": True, "fast": plan.fast}
        self.attack: dict[str, Any] = self.common | {
            "method": plan.method,
            "budget": plan.budget,
            "target": plan.target,
            "mask": plan.mask,
        }

    def run(self, out: Path | None) -> Entry:
        clean = evaluate(self.model, self.data.test, across_ranks=True)
        if not self.plan.allow_chance:
            require_above_chance(clean)
        plan, started = self.plan, time.monotonic()
        self.progress("attacking", None)
        entry: dict[str, Any] = {"eps_uni": None}
        if plan.perturbation is not None:
            curve = [best := self._scored(plan.perturbation)]
        elif plan.eps is not None:
            curve = [best := self._fitted(plan.eps)]
        else:
            found = universal_robustness(
                self.model,
                self.data.train,
                self.test,
                plan.rate,
                norm=plan.norm,
                allow_chance=True,
                progress=lambda trial: self.progress("attacking", trial),
                **self.attack,
            )
            best, curve = Trial(found.perturbation, found.scores), list(found.curve)
            entry = {"eps_uni": found.eps, "rate": found.rate}
        seconds, perturbation = time.monotonic() - started, best.perturbation
        if out is not None and ranks.rank() == 0:  # Before anything else can fail.
            perturbation.save(out / PERTURBATION_FILE)

        if plan.analyses and best.eps > 0 and NO_GRADIENT not in perturbation.notes:
            self.progress("analysing", None)
            # At the radius that was sought the ladder would be full from its first rung.
            analysed = best
            if "rate" in entry:
                curve.append(analysed := self._fitted(best.eps / 2))
            with suppress(NoGradient):  # A saved perturbation may come from another model.
                entry |= self._analyses(analysed.perturbation)
        curve.sort(key=lambda trial: trial.eps)

        self.progress("scoring", None)
        notes = list(perturbation.notes)
        if plan.analyses and best.eps > 0 and "ladder" not in entry:
            notes.append("The analyses were skipped: they need gradients, and a reliable attack.")
        if self.left_out:
            notes.append(f"Left out {self.left_out:,} test images that it had been fitted on.")
        nothing = replace(perturbation, delta=perturbation.delta * 0)
        aim = [t for t in (perturbation.target, perturbation.threat.mask) if t is not None]
        asked = as_method(plan.method).name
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
            clean=results.Scores(**self.scorer(nothing).to_json()),
            noise_rate=self._noise_rate(perturbation),
            curve=[self._point(trial) for trial in curve],
        )
        if out is not None and ranks.rank() == 0:
            self._examples(best, curve).save(out / EXAMPLES_FILE)
            write_file(out / "perturbation.png", _picture(perturbation))
        if self.data.dense:
            entry |= {"mean_iou": clean.mean_iou, "class_iou": clean.class_iou}
        return Entry(id=model_id(self.model), accuracy=clean.accuracy, attack=attack, **entry)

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
        return self.scorer(like.like_noise(self.plan.seed)).success_rate

    def _analyses(self, perturbation: Perturbation) -> dict[str, Any]:
        # Both attack every image many times, so the larger the images, the fewer of them.
        fitting = max((1 << 22) // perturbation.delta.numel(), 2)
        batch_size = min(1 << fitting.bit_length() - 1, 4 if self.data.dense else 64)
        few = self.test.spread(batch_size * ranks.world_size() * (2 if fitting > 128 else 1))
        rungs = risk_ladder(self.model, few, perturbation, batch_size=batch_size, **self.common)
        both = {"eps": perturbation.eps, "images": len(few)}
        ladder = [{"sharedness": sharedness, "rate": rate} for sharedness, rate in rungs.items()]
        accuracy = pgd_accuracy(self.model, few, threat=perturbation.threat, **self.common)
        return {"ladder": both | {"rungs": ladder}, "pgd": both | {"accuracy": accuracy}}

    def _examples(self, best: Trial, curve: list[Trial]) -> Examples:
        few = self.test.spread(3 if self.data.dense else 8)
        images, labels = map(torch.stack, zip(*map(few.read, range(len(few))), strict=True))
        perturbation = best.perturbation.to("cpu")
        perturbed = perturbation(images)
        size = images.shape[2:] if self.data.dense else ()

        def predicted(pixels: Tensor) -> Any:
            logits = fit_to_labels(infer(self.model, as_pixels(pixels), logits_of), size)
            return logits.argmax(1).int().cpu().numpy()

        # Radii crowd around the result, so take the nearest to each of a few spread-out ones.
        wanted = [best.eps * 2.0**power for power in range(2 - _SHOWN_RADII, 2)]
        tried = [*curve, best]
        shown = {(t := min(tried, key=lambda t: abs(t.eps - eps))).eps: t for eps in wanted}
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
    grey = torch.full((channels, height, width), 128, dtype=torch.uint8)
    pixels = perturbation(grey)[: 3 if channels >= 3 else 1].permute(1, 2, 0).squeeze(2)
    zoom = max(256 // max(height, width), 1)
    image = Image.fromarray(pixels.numpy())
    buffer = io.BytesIO()
    image.resize((width * zoom, height * zoom), Image.Resampling.NEAREST).save(buffer, "png")
    return buffer.getvalue()
