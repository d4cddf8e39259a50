"""Loading a model, data and an attack's aim, by name, so that they fit each other."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sat_ext.attacks.perturbation import Perturbation
from sat_ext.data import Splits, display_names
from sat_ext.data.classes import find_names, mask_table
from sat_ext.data.images import fit_mask, read_image, read_mask
from sat_ext.evaluation.assessment import Plan
from sat_ext.evaluation.unseen import load_unseen
from sat_ext.models import Model, describe_model, load_model
from sat_ext.models.catalog import is_factory
from sat_ext.records.provenance import Provenance
from sat_ext.runtime.model import infer
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.tasks import as_task


def load_for_attack(
    data: str,
    model: str,
    weights: str | Path | None = None,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    output: int | str | None = None,
    perturbation: Path | None = None,
    **options: Any,
) -> tuple[Model, Splits, Plan]:
    """The model decides the classes and the image size. `options` go to `Plan` or `load_data`."""
    planned = {f.name: options.pop(f.name) for f in fields(Plan) if f.name in options}
    saved = None if perturbation is None else Perturbation.load(perturbation).into(PixelSpace())
    if saved is not None and (planned.get("target") or planned.get("mask")):
        raise ValueError("a saved perturbation brings its own target and mask")
    channels = options.get("channels") or describe_model(model, weights).channels
    network, about = load_model(
        model, weights, mean=mean, std=std, output=output, channels=channels
    )
    if not about.trained:
        raise ValueError(f"{model} is untrained: give its weights, or a trained run's folder")
    # `load_unseen` takes the options of the training itself, unless it is told not to.
    wanted: Any = replace(about, reading={}).input_options(options.pop("size", None))
    wanted["classes"] = about.labels
    given: Any = {name: value for name, value in options.items() if value is not None}
    # A factory's weights have learnt from something, and nothing says from what.
    provenance = network.provenance or (Provenance() if is_factory(about.spec) else None)
    load = partial(load_unseen, data, provenance, **wanted | given)
    splits = load()
    if splits.options.classes is None and splits.labelled:
        # Only running the model shows its classes, and they decide how labels are to be read.
        splits = load(classes=_count_classes(network, splits))
    return network, splits, read_plan(splits, perturbation=saved, allow_chance=False, **planned)


def _count_classes(model: Model, data: Splits) -> int:
    task, x = as_task(None, None, model), torch.stack([data.test[0][0], data.train[0][0]])
    output = infer(model, x, read=task.read)
    task.for_output(output, x)  # Refuses an output that is no logits.
    return int(output.shape[1])


def read_plan(data: Splits, **given: Any) -> Plan:
    """A plan whose target and mask are given as a user names them."""
    names = {key: given.pop(key, None) for key in ("name", "target", "mask")}
    target, mask = names["target"], names["mask"]
    aim = None if target is None else read_target(target, data)
    if isinstance(aim, int) and data.labelled and aim >= data.classes:
        raise ValueError(f"target {aim} is not among the {data.classes} classes")
    area = None if mask is None else _read_area(Path(mask), data)
    return Plan(target=aim, mask=area, names=names, **given)


def read_target(text: str, data: Splits) -> int | Tensor:
    """A class by its name or else its number, or a scene: a mask image, or `scene:N`."""
    if text.startswith("scene:"):
        return _training_scene(text.removeprefix("scene:"), data)
    for names in (data.class_names, display_names(data.class_names)):
        if (index := find_names([text], names)[0]) is not None:
            return index
    if text.isdecimal():
        return int(text)
    if not Path(text).is_file():
        some = ", ".join(display_names(data.class_names[:5]))
        raise ValueError(f"target {text!r} is neither a file nor a class such as {some}")
    scene = fit_mask(read_mask(Path(text)), data.shape).long()
    values = dict.fromkeys(scene.unique().tolist(), text)
    void, first = data.options.void, data.options.first_class
    # Some data sets mark void with the number after their last class, as CamVid does.
    if void is None and not first and data.classes in values:
        void = data.classes
    _, table = mask_table(values, None, data.classes, void, first)
    return torch.from_numpy(table).long()[scene]


def _training_scene(number: str, data: Splits) -> Tensor:
    if not data.dense:
        raise ValueError(f"target scene:{number} needs segmentation data")
    if not (number.isdecimal() and int(number) < len(data.train)):
        raise ValueError(f"target scene:{number} must number a scene, 0 to {len(data.train) - 1}")
    return data.train[int(number)][1]


def _read_area(path: Path, data: Splits) -> Tensor:
    white = np.asarray(read_image(path).convert("L")) > 127
    return fit_mask(white.astype(np.uint8), data.shape).to(torch.bool)
