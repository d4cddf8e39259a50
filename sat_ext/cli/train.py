"""`sat-ext train`"""

from dataclasses import fields
from typing import Annotated, Any, get_args

from sat_ext.cli import options
from sat_ext.cli.measure import Budget, Trials
from sat_ext.cli.options import option, radius, several
from sat_ext.cli.progress import Display, say
from sat_ext.cli.report import say_report
from sat_ext.cli.summary import say_details
from sat_ext.training.settings import (
    DefenseName,
    OptimizerName,
    PrecisionName,
    ScheduleName,
    Settings,
)

_DEFENSE, _POOL, _LEARNING = "Defense", "Pools", "Learning"


def train(
    data: options.Data,
    model: options.Model,
    out: options.Out,
    weights: options.Weights = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    void: options.Void = None,
    held_out: options.HeldOut = 0.2,
    split_seed: options.SplitSeed = 0,
    validation: options.Validation = False,
    defense: Annotated[
        DefenseName,
        option(_DEFENSE, f"One of {', '.join(get_args(DefenseName))}.", "NAME"),
    ] = Settings.defense,
    eps: Annotated[
        float | None, option(_DEFENSE, "The radius; for shared, 14/255.", "R", parser=radius)
    ] = None,
    sharedness: Annotated[
        int | None, option(_DEFENSE, "Images a perturbation; for shared, 64.")
    ] = None,
    sigma: Annotated[
        float | None, option(_DEFENSE, "The perturbed images' weight; for shared, 0.7.")
    ] = None,
    steps: Annotated[int | None, option(_DEFENSE, "Of the adversary; 4, or 1 for warm.")] = None,
    step_size: Annotated[
        float | None,
        option(_DEFENSE, "Of the adversary; for shared, 2 eps / steps.", "R", parser=radius),
    ] = None,
    pool_size: Annotated[
        int | None, option(_POOL, "Perturbations: 10 or 1 a round; for warm, 2 a class.")
    ] = None,
    pool_images: Annotated[int | None, option(_POOL, "Images for each; 10,000, or all.")] = None,
    pool_epochs: Annotated[int | None, option(_POOL, "Epochs a round; 5, or 1.")] = None,
    pool_passes: Annotated[int, option(_POOL, "Of DeepFool, at most.")] = Settings.pool_passes,
    epochs: Annotated[int | None, option(_LEARNING, "24, or 14 when fine-tuning.")] = None,
    batch_size: Annotated[
        int | None, option(_LEARNING, "Over all GPUs; 128, or 8 for segmentation.")
    ] = None,
    optimizer: Annotated[
        OptimizerName, option(_LEARNING, "Nesterov SGD, or AdamW.")
    ] = Settings.optimizer,
    lr: Annotated[
        float | None, option(_LEARNING, "The highest rate; for SGD 0.15, or 0.03 when fine-tuning.")
    ] = None,
    schedule: Annotated[ScheduleName, option(_LEARNING, "Of the rate.")] = Settings.schedule,
    milestones: Annotated[
        Any,
        option(_LEARNING, "Epochs after which `step` divides by 10.", "N,N", parser=several(int)),
    ] = None,
    momentum: Annotated[float, option(_LEARNING, "For Adam, beta 1.")] = Settings.momentum,
    weight_decay: Annotated[
        float, option(_LEARNING, "Not on biases and norms.")
    ] = Settings.weight_decay,
    label_smoothing: Annotated[
        float, option(_LEARNING, "Of the defender's loss.")
    ] = Settings.label_smoothing,
    fine_tune: Annotated[
        bool | None, option(_LEARNING, "Use the gentler defaults; on if weights are loaded.")
    ] = None,
    shift: Annotated[int | None, option(_LEARNING, "Shift images by up to this.", "PIXELS")] = None,
    flip: Annotated[bool | None, option(_LEARNING, "Mirror half the images.")] = None,
    precision: Annotated[
        PrecisionName, option(_LEARNING, "Of the training pass.")
    ] = Settings.precision,
    fast: Annotated[
        bool, option(_LEARNING, "Attack a frozen model, and replay CUDA graphs.")
    ] = Settings.fast,
    measure: Annotated[
        bool, option(None, "Afterwards find the model's eps_uni, as `evaluate` would.")
    ] = True,
    budget: Budget = None,
    device: options.Device = None,
    seed: options.Seed = Settings.seed,
) -> None:
    """Train a model, or harden a trained one. The same command resumes a run that was stopped."""
    given: dict[str, Any] = locals() | {"milestones": milestones or ()}
    settings = Settings(**{field.name: given[field.name] for field in fields(Settings)})

    from sat_ext.cli.devices import on_device
    from sat_ext.evaluation.assessment import Plan
    from sat_ext.training import run
    from sat_ext.training.inputs import load_for_training

    with on_device(device) as where:
        network, description, splits = load_for_training(
            data,
            model,
            weights,
            seed=seed,
            size=size,
            mean=mean,
            std=std,
            void=void,
            held_out=held_out,
            split_seed=split_seed,
            validation=validation,
        )
        say(
            f"{splits.name}: {len(splits.train):,} training and {len(splits.test):,} test images "
            f"of {'x'.join(map(str, splits.shape))}, {splits.classes} classes; "
            f"{description.spec} on {where}, defense {defense}"
        )
        with Display() as display:
            entry = run.train(
                network,
                splits,
                settings,
                out=out,
                description=description,
                device=where,
                progress=display.training,
                plan=Plan(budget=budget, seed=seed, fast=fast) if measure else None,
                attacking=Trials(display),
            )
    if "attack" in entry:
        say_details(entry)
    iou = f", mean IoU {entry['mean_iou']:.2%}" if entry.get("mean_iou") is not None else ""
    say(f"test accuracy {entry['accuracy']:.2%}{iou}; the model and its results are in {out}")
    say_report(out)
