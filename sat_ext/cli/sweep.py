"""`sat-ext sweep`"""

from typing import Annotated

import typer

from sat_ext.cli.errors import explain
from sat_ext.cli.options import Device, Out, option
from sat_ext.cli.progress import Display, say
from sat_ext.cli.report import say_report
from sat_ext.cli.summary import brief, say_understood
from sat_ext.records.recipe import RECIPES, find_recipe
from sat_ext.records.results import Entry

_RECIPE = f"A TOML file, or one of {', '.join(RECIPES)}. The small ones suit a CPU."


def sweep(
    recipe: Annotated[str, typer.Argument(help=_RECIPE)],
    out: Out,
    data: Annotated[str | None, option("Use this data in place of the recipe's.")] = None,
    model: Annotated[str | None, option("Start from this model in place of the recipe's.")] = None,
    max_accuracy_loss: Annotated[
        str | None, option("The chosen model may lose this much accuracy, such as 3.5%.", "SHARE")
    ] = None,
    dry_run: Annotated[bool, option("Check everything, list the runs, and stop.")] = False,
    device: Device = None,
) -> int:
    """Train and attack a grid of defenses. The same command skips the runs that are finished."""
    with Display() as display:
        from sat_ext.cli.devices import on_device
        from sat_ext.report import comparisons, load
        from sat_ext.report.findings import choice
        from sat_ext.runtime import ranks
        from sat_ext.sweep import Sweep, read_recipe
        from sat_ext.sweep.table import CSV_FILE

        read = read_recipe(recipe, data=data, model=model, max_accuracy_loss=max_accuracy_loss)
        with on_device(device) as where:
            work = Sweep(read, out, where)
            say_understood(work.data, work.start, read.inputs["model"], where)
            count, first = len(work.cells), ranks.rank() == 0
            say(
                f"{count} runs (the starting model, and {count - 1} from "
                f"{len(read.grid)} combinations), each attacked by "
                f"{', '.join(attack.folder for attack in read.attacks)}; "
                f"{len(work.finished)} finished, {count - len(work.finished)} to do"
            )
            if dry_run:
                for name in work.cells:
                    say(f"  {name}{' (finished)' * (name in work.finished)}")
                say(f"the recipe is {find_recipe(recipe)}")
                return 0
            display.idle, names = "preparing", display.runs(list(work.cells), work.finished)
            outcomes = zip(names, work.run(display.steps), strict=True)
            for number, (name, (_, outcome)) in enumerate(outcomes, 1):
                if isinstance(outcome, Exception):
                    say(f"{number}/{count} {name} failed: {explain(outcome) or repr(outcome)}")
                    continue
                for entry in map(Entry.parse, outcome):
                    say(f"{number}/{count} {entry.folder}: {brief(entry)}")
    if first:
        say(f"the table is in {out / CSV_FILE}")
        say_report(out)
        if work.failures:
            say(f"failed, and tried again next time: {', '.join(f.name for f in work.failures)}")
        for group in comparisons(load(out)):
            say(f"{group[0].trial}: {choice(group)}")
    # If another rank ended with an error, torchrun would stop the first amid its report.
    return 1 if work.failures and first else 0
