"""The `sat-ext` command: parse, call the library, print.

Each command has a module, and imports torch inside its function so that `--help` stays quick.
"""

from collections.abc import Sequence

import typer

from sat_ext.cli.demo import demo
from sat_ext.cli.errors import run_reporting
from sat_ext.cli.info import info
from sat_ext.cli.measure import attack, evaluate
from sat_ext.cli.report import report
from sat_ext.cli.sweep import sweep
from sat_ext.cli.train import train

app = typer.Typer(
    help="Measure how easily one fixed perturbation fools a vision model, and harden it.",
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (demo, train, attack, evaluate, sweep, report, info):
    app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    command = typer.main.get_command(app)
    return run_reporting(lambda: command.main(arguments, "sat-ext", standalone_mode=False))
