"""From a model and data to a hardened model and its results."""

import os
import shutil
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sat_ext.data import Augment, Loader, Split, Splits, among
from sat_ext.evaluation.assessment import Plan, assess
from sat_ext.evaluation.outputs import model_id, run_of
from sat_ext.evaluation.robustness import Trial
from sat_ext.evaluation.scoring import evaluate
from sat_ext.evaluation.unseen import reading_of, unseen
from sat_ext.models import Description, Model, Normalize, is_published, save_model
from sat_ext.records.provenance import Provenance
from sat_ext.records.record import difference
from sat_ext.records.results import RESULTS_FILE, Entry, Run
from sat_ext.registry import NORMS
from sat_ext.runtime import ranks
from sat_ext.runtime.model import is_quantised, unwrap
from sat_ext.tasks import as_task
from sat_ext.training.checkpoint import Position, RunFolder, identify
from sat_ext.training.loop import Loop, Progress
from sat_ext.training.probe import lay_out, probe
from sat_ext.training.settings import Settings
from sat_ext.training.step import Step


def train(
    model: nn.Module,
    data: Splits,
    settings: Settings = Settings(),  # noqa: B008 (it is frozen)
    *,
    out: str | os.PathLike[str] | None = None,
    description: Description | None = None,
    name: str | None = None,
    device: torch.device | str | None = None,
    progress: Callable[[Progress], None] | None = None,
    plan: Plan | None = None,
    attacking: Callable[[Trial], None] | None = None,
) -> dict[str, Any]:
    """Train `model` in place, leave it in eval mode, and return its entry for `results.json`.

    It is for classification and segmentation: with a task of your own, use a criterion in your own
    loop. Under `torch.distributed` every rank makes the same call.

    Args:
        model: Takes images in [0, 1], as those of `sat_ext.models.load_model` do.
        data: From `sat_ext.data.load_data`.
        settings: The defense, the optimiser and the rest.
        out: The folder for checkpoints, the model and the results. If it holds the beginning of
            this run, the run goes on; if it holds another, it is refused. None writes nothing.
        description: The one that `load_model` returned, to be saved with the weights.
        name: Of the model in the results; by default that of `out`, or of the defense.
        device: Where the model is moved; by default it stays.
        progress: Called as the steps go by, and after each epoch.
        plan: How to measure the trained model's robustness; None leaves `eps_uni` open.
        attacking: Called with each radius that it tries.

    Raises:
        Diverged: The loss or the weights blew up. The last checkpoint is from before that.
    """
    if not isinstance(data, Splits):
        raise TypeError(
            f"train takes the Splits of sat_ext.data.load_data, not a {type(data).__name__}: for "
            "a loader of your own, use sat_ext.SharedAdversarialLoss in your own loop"
        )
    if not data.labelled:
        raise ValueError(f"{data.name} has no labels to train on")
    if is_quantised(unwrap(model)) or not list(model.parameters()):
        raise ValueError(
            "the model needs parameters to train, which a quantised or an ONNX model lacks: "
            "train the floating-point model that it was made from"
        )
    model = unwrap(model) if device is None else unwrap(model).to(device)
    device = next(model.parameters(), torch.empty(0)).device
    measuring = plan.identity(data) if plan else {}  # A mistake in it shows before the training.
    provenance = getattr(model, "provenance", None)
    provenance = provenance and provenance.of(model.parameters())
    data = unseen(data, provenance)
    trained = description is not None and _has_learnt(description)
    settings = settings.resolved(dense=data.dense, trained=trained, **asdict(data.augment))
    folder = None if out is None else RunFolder(Path(out), identify(model, data, settings))
    data, provenance = _learning(data, provenance or Provenance(complete=True))
    whole, description = _described(model, description, data)
    parent = model_id(whole)

    def save(path: Path) -> None:
        if ranks.rank() == 0:
            save_model(path, whole, description)

    def record(entry: Entry, **more: Any) -> None:
        if folder and ranks.rank() == 0:
            run_of("train", data, [entry], **more).save(folder.path)

    # A fiftieth of an epoch's images keeps the curve's cost to a few percent of the epoch's.
    watched = data.test.spread(max(len(data.train) // 50, 8 if data.dense else 128))

    def end_epoch(done: int) -> dict[str, Any]:
        rounds, rest = divmod(done, settings.round_epochs or 1)
        if folder and settings.round_epochs and not rest:
            save(folder.path / f"round-{rounds}")
        return _score(model, watched)

    opened: Any = folder.open() if folder else nullcontext((Position(), {}))
    with opened as (position, state):
        model.provenance = whole.provenance = provenance  # type: ignore[assignment]
        with _training(model, device):
            step, loader = prepare_step(model, data, settings, device)
            if state:
                step.restore(state)
                state.clear()
            Loop(step, loader, settings, position, folder, progress).run(end_epoch)
        model.provenance = whole.provenance = provenance.of(model.parameters())  # type: ignore[assignment]
        execution = str(step.execution)
        del step, loader  # Scoring may need their memory.
        if folder:
            save(folder.path)
        entry = _finished_entry(folder, measuring) or Entry.parse(
            {
                "name": name or (folder.path.resolve().name if folder else settings.defense),
                "id": model_id(whole),
                "parent": parent,
                **_score(model, data.test),
                "eps_uni": None,
                "settings": asdict(settings),
                "training_unit": NORMS[settings.norm].unit,
                "history": position.history,
                "execution": execution,
            }
        )
        if entry.attack is None:
            record(entry)
        if entry.attack is None and plan is not None:
            path = folder.path if folder else None
            found = assess(model, data, plan, out=path, progress=attacking)
            record(entry := entry.measured(found).but(id=model_id(whole)), identity=measuring)
    return entry.to_json()


def _learning(data: Splits, before: Provenance) -> tuple[Splits, Provenance]:
    """The data without test images that it also trains on, and the provenance after training."""
    learnt = data.train.content_digests()
    # Of streamed files, `load_data` finds only the copies with the same bytes.
    if (copies := among(data.test, learnt)).all():
        raise ValueError(f"every test image of {data.name} is also a training image")
    if copies.any():
        notice = f"left out {int(copies.sum()):,} test images that are copies of training images"
        warnings.warn(notice, stacklevel=3)
        test = data.test.subset((~copies).nonzero()[:, 0])
        data = replace(data, test=test, notices=(*data.notices, notice))
    return data, before.then(learnt.numpy(), data.test.content_digests().numpy(), reading_of(data))


def _finished_entry(folder: RunFolder | None, measuring: dict[str, Any]) -> Entry | None:
    """The entry of an earlier call of this very run, less any attack that was planned otherwise."""
    entry = None
    if folder and ranks.rank() == 0 and (folder.path / RESULTS_FILE).exists():
        run = Run.load(folder.path)
        (entry,) = run.models
        if entry.attack and difference(run.identity, measuring):
            _set_aside(folder.path)
            entry = entry.unmeasured()
    return ranks.first_rank_value(entry)


def _set_aside(folder: Path) -> None:
    """Keep a measurement that is about to be replaced, in a folder that a report can read."""
    aside = next(path for n in count(1) if not (path := folder / f"earlier-{n}").exists())
    aside.mkdir()
    for pattern in ("perturbation.*", "examples.safetensors", RESULTS_FILE):
        for path in folder.glob(pattern):
            shutil.copy(path, aside)


def prepare_step(
    model: nn.Module, data: Splits, settings: Settings, device: torch.device
) -> tuple[Step, Loader]:
    """The step and the batches of a run, from resolved settings."""
    loader = Loader(
        data.train,
        settings.batch_size or 1,
        device=device,
        augment=Augment(settings.shift or 0, bool(settings.flip)),
        seed=settings.seed,
        rank=ranks.rank(),
        world=ranks.world_size(),
    )
    x, y = (torch.stack([part, part]).to(device) for part in data.train[0])
    task = as_task(None, None, model)
    mode = probe(model, x, y, data.classes, settings.precision, task)
    return Step(model, data, settings, mode, task), loader


@contextmanager
def _training(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Afterwards the caller's generators and flags are as they were, and the model is plain."""
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    others = [] if device.type == "cpu" else [device]
    try:
        with (
            torch.random.fork_rng(others, device_type=device.type),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        ):
            yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)  # They hold the pass, and so the whole card.
        error.add_note("Lower batch_size. Splitting the pass would change BatchNorm's statistics.")
        raise
    finally:
        torch.backends.cudnn.benchmark = benchmark
        model.eval().zero_grad()
        lay_out(model, torch.contiguous_format)


def _has_learnt(description: Description) -> bool:
    """Published weights are worth keeping even under a fresh head."""
    return description.trained or is_published(description.spec)


def _described(
    model: nn.Module, description: Description | None, data: Splits
) -> tuple[nn.Module, Description]:
    """A bare module is saved under the name of its class, with no normalisation."""
    if not isinstance(model, Model):
        model = Model(Normalize((0.0,), (1.0,)), model)
    if description is None:
        kind, normalize = type(model.network), model.normalize
        mean, std = (tuple(t.flatten().tolist()) for t in (normalize.mean, normalize.std))
        spec = f"{kind.__module__}:{kind.__name__}"
        channels, height, width = data.shape
        names = data.class_names
        description = Description(spec, len(names), names, channels, mean, std, (height, width))
    return model, replace(description, size=data.shape[1:], preprocess=data.options.preprocess)


def _score(model: nn.Module, split: Split) -> dict[str, Any]:
    scores = evaluate(model, split, across_ranks=True)
    dense = split.read(0)[1].ndim > 0
    return {"accuracy": scores.accuracy} | ({"mean_iou": scores.mean_iou} if dense else {})
