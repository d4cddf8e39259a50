"""`sat-ext train`"""

from functools import partial
from typing import Annotated

from sat_ext.cli.options import Budget, Device, Out, grouped, option
from sat_ext.cli.progress import Display, say, say_trial
from sat_ext.cli.report import say_report
from sat_ext.cli.summary import say_details, say_understood
from sat_ext.records.options import Inputs
from sat_ext.records.results import Entry
from sat_ext.training.settings import Settings


@grouped
def train(
    inputs: Inputs,
    out: Out,
    settings: Settings,
    measure: Annotated[bool, option("Then find the model's eps_uni, as `evaluate` would.")] = True,
    budget: Budget = None,
    device: Device = None,
) -> None:
    """Train a model, or harden a trained one. The same command resumes a run that was stopped."""
    with Display() as display:
        from sat_ext.cli.devices import on_device
        from sat_ext.evaluation.assessment import Plan
        from sat_ext.training import run
        from sat_ext.training.inputs import load_for_training

        plan = Plan(norm=settings.norm, budget=budget, seed=settings.seed, fast=settings.fast)
        with on_device(device) as where:
            network, description, splits = load_for_training(
                **inputs.keywords(), seed=settings.seed, resuming=out
            )
            say_understood(splits, network, description.spec, where)
            display.idle = "preparing"
            entry = run.train(
                network,
                splits,
                settings,
                out=out,
                description=description,
                device=where,
                progress=partial(display.training, then_attacks=measure),
                plan=plan if measure else None,
                attacking=say_trial,
            )
    say_details(Entry.parse(entry))
    say(f"the model and its results are in {out}")
    say_report(out)
