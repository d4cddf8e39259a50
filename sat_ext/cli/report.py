"""`sat-ext report`"""

from pathlib import Path
from typing import Annotated

import typer

from sat_ext.cli.options import option
from sat_ext.cli.progress import is_first_rank, say


def report(
    folders: Annotated[
        list[Path], typer.Argument(help="The folders of the runs.", metavar="DIR...")
    ],
    out: Annotated[
        Path | None, option("Write to this folder, not to the run's own or ./comparison.", "DIR")
    ] = None,
) -> None:
    """Redraw a run's report, or compare several runs, from their saved results alone."""
    from sat_ext.report import comparisons, finding, load
    from sat_ext.report.runs import headings

    groups = comparisons(load(*folders))
    for group, heading in zip(groups, headings(groups), strict=True):
        say(f"{heading}: {finding(group)}")
    say_report(*folders, out=out or (Path("comparison") if len(folders) > 1 else None))


def say_report(*folders: Path, out: Path | None = None) -> None:
    """Write the report, once for all ranks, and say where it is."""
    if is_first_rank():
        from sat_ext.report import write_report

        say(f"the report is {write_report(*folders, out=out)}")
