"""`sat-ext demo`"""

from pathlib import Path
from typing import Annotated, Literal

from sat_ext.cli.options import Device, option
from sat_ext.cli.progress import Display, say
from sat_ext.cli.report import say_report
from sat_ext.cli.summary import say_table


def demo(
    task: Annotated[
        Literal["classification", "segmentation"], option("Segmentation gets a targeted attack.")
    ] = "classification",
    out: Annotated[Path | None, option("Write to this folder, not under ./runs.", "DIR")] = None,
    device: Device = None,
    seed: Annotated[int, option("The seed of everything random.", min=0)] = 0,
) -> None:
    """Train, attack and harden small models on a built-in sample. It needs no network."""
    out = out or Path("runs", "demo-segmentation" if task == "segmentation" else "demo")
    with Display() as display:
        from sat_ext.cli.devices import on_device
        from sat_ext.demo import classification, run_demo, segmentation
        from sat_ext.evaluation.outputs import holding, run_of

        chosen = segmentation() if task == "segmentation" else classification()
        data, entries, names = chosen.data, [], list(chosen.defenses)
        say(data.describe())
        # Any demo may replace another: it takes a minute to have the old one back.
        with on_device(device) as where, holding(out, "demo"):
            display.idle, measured = "preparing", run_demo(chosen, out, seed, where, display.steps)
            for name, entry in zip(display.runs(names), measured, strict=True):
                entries.append(entry)
                run_of("demo", data, entries, arguments={"seed": seed}).save(out)
                say(f"{len(entries)}/{len(names)} {name}: trained and attacked")
    say("")
    say_table(entries)
    say(f"the models, their perturbations as pictures and the results are in {out}")
    say_report(out)
