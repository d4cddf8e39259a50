"""`sat-ext attack` and `sat-ext evaluate`"""

from pathlib import Path
from typing import Annotated, Any

from sat_ext.cli.options import Device, Out, grouped, option, radius
from sat_ext.cli.progress import Display, say, say_trial
from sat_ext.cli.report import say_report
from sat_ext.cli.summary import say_details, say_understood
from sat_ext.records.options import AttackOptions, Inputs


@grouped
def attack(
    inputs: Inputs,
    eps: Annotated[float, option("The radius, such as 10/255.", "R", parser=radius)],
    out: Out,
    options: AttackOptions,
    device: Device = None,
) -> None:
    """Fit one perturbation of a given radius, and score it on held-out images."""
    _measure("attack", inputs, options, out, device, eps=eps)


@grouped
def evaluate(
    inputs: Inputs,
    out: Out,
    options: AttackOptions,
    rate: Annotated[
        float | None, option("Search for this success rate; 0.75, or 0.95 of pixels.", min=0, max=1)
    ] = None,
    perturbation: Annotated[
        Path | None, option("Score this saved perturbation, and search for none.", "FILE")
    ] = None,
    device: Device = None,
) -> None:
    """Find the smallest radius at which one perturbation fools a model."""
    _measure("evaluate", inputs, options, out, device, rate=rate, perturbation=perturbation)


def _measure(
    command: str, inputs: Inputs, options: AttackOptions, out: Path, device: str | None, **more: Any
) -> None:
    analyses = command == "evaluate" if options.analyses is None else options.analyses
    arguments: Any = inputs.keywords() | dict(options) | more | {"analyses": analyses}
    with Display() as display:
        from sat_ext.cli.devices import on_device
        from sat_ext.evaluation.assessment import assess
        from sat_ext.evaluation.inputs import load_for_attack
        from sat_ext.evaluation.outputs import holding, run_of
        from sat_ext.evaluation.unseen import reading_of
        from sat_ext.runtime import ranks
        from sat_ext.runtime.model import is_quantised

        with on_device(device) as chosen:
            network, splits, plan = load_for_attack(**arguments)
            where = "cpu" if is_quantised(network) else chosen
            say_understood(splits, network, inputs.model, where)
            display.idle = "preparing"
            arguments |= reading_of(splits)
            with holding(out, command, **arguments):
                entry = assess(network.to(where), splits, plan, out=out, progress=say_trial)
                if ranks.rank() == 0:
                    named = entry.but(name=Path(inputs.weights or inputs.model).name)
                    run_of(command, splits, [named], arguments=arguments).save(out)
    say_details(entry)
    say(f"the perturbation and the results are in {out}")
    say_report(out)
