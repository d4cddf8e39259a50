"""`sat-ext train`"""

from dataclasses import Field, fields
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from sat_ext.cli import options
from sat_ext.cli.measure import Budget, Trials
from sat_ext.cli.options import option, radius, several
from sat_ext.cli.progress import Display, say
from sat_ext.cli.report import say_report
from sat_ext.cli.summary import say_details
from sat_ext.training.settings import DEFENSE_SETTINGS, RADII, Settings, annotations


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
    measure: Annotated[
        bool, option(None, "Afterwards find the model's eps_uni, as `evaluate` would.")
    ] = True,
    budget: Budget = None,
    device: options.Device = None,
    **given: Any,
) -> None:
    """Train a model, or harden a trained one. The same command resumes a run that was stopped."""
    settings = Settings(**{name: value for name, value in given.items() if value is not None})

    from sat_ext.cli.devices import on_device
    from sat_ext.evaluation.assessment import Plan
    from sat_ext.training import run
    from sat_ext.training.inputs import load_for_training

    with on_device(device) as where:
        network, description, splits = load_for_training(
            data,
            model,
            weights,
            seed=settings.seed,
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
            f"{description.spec} on {where}, defense {settings.defense}"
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
                plan=Plan(budget=budget, seed=settings.seed, fast=settings.fast)
                if measure
                else None,
                attacking=Trials(display),
            )
    if "attack" in entry:
        say_details(entry)
    iou = f", mean IoU {entry['mean_iou']:.2%}" if entry.get("mean_iou") is not None else ""
    say(f"test accuracy {entry['accuracy']:.2%}{iou}; the model and its results are in {out}")
    say_report(out)


def _option_for(setting: Field[Any]) -> Parameter:
    name, kind, default = setting.name, annotations()[setting.name], setting.default
    reading: dict[str, Any] = {}
    if name == "defense":
        reading = {"metavar": "NAME"}  # Its choices would fill the help's whole width.
    elif name in RADII:
        reading = {"metavar": "R", "parser": radius}
    elif name == "milestones":
        kind, default, reading = Any, None, {"metavar": "N,N", "parser": several(int)}
    panel = "Defense" if name in ("defense", *DEFENSE_SETTINGS) else "Learning"
    described = Annotated[kind, option(panel, setting.metadata["description"], **reading)]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=described)


# Typer reads a command's options from its signature, in which `**given` stands for the settings.
*_own, _ = signature(train).parameters.values()
train.__signature__ = Signature([*_own, *map(_option_for, fields(Settings))])  # type: ignore[attr-defined]
