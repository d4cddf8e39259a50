"""`sat-ext demo`"""

from pathlib import Path
from typing import Annotated, Literal

from sat_ext.cli import options
from sat_ext.cli.measure import Trials
from sat_ext.cli.progress import Display, say
from sat_ext.cli.report import say_report
from sat_ext.cli.summary import say_table


def demo(
    task: Annotated[
        Literal["classification", "segmentation"],
        options.option(None, "classification, or segmentation under a targeted attack.", "TASK"),
    ] = "classification",
    out: Annotated[
        Path | None, options.option(None, "runs/demo, or runs/demo-segmentation.", "DIR")
    ] = None,
    device: options.Device = None,
    seed: options.Seed = 0,
) -> None:
    """Train, attack and harden small models on a built-in sample. It needs no network."""
    from sat_ext.cli.devices import on_device
    from sat_ext.demo import classification, run_demo, segmentation
    from sat_ext.results import claimed, write_results

    dense = task == "segmentation"
    out = out or Path("runs", "demo-segmentation" if dense else "demo")
    chosen = segmentation() if dense else classification()
    data, entries = chosen.data, []
    say(f"{data.name}: {len(data.train):,} training and {len(data.test):,} test images")
    # Any demo may replace another: it takes a minute to have the old one back.
    with claimed(out, "demo", {}), on_device(device) as where, Display() as display:
        for entry in run_demo(
            chosen,
            out,
            seed,
            where,
            lambda name: lambda at: display.update(f"{name}: training", at.step, at.steps),
            lambda name: Trials(display, f"{name}: ", lines=False),
        ):
            entries.append(entry)
            write_results(out, "demo", data, entries, seed=seed)
            say(f"{len(entries)}/{len(chosen.defenses)} {entry['name']}: trained and attacked")
    say("")
    say_table(entries)
    say(f"the models, their perturbations as pictures and the results are in {out}")
    say_report(out)
