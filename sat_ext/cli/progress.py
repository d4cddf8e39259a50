"""Showing long work: a bar on a terminal, plain lines in a log, nothing on the other ranks."""

import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from sat_ext.evaluation.robustness import Trial
    from sat_ext.training.loop import Progress

_SECONDS_PER_LINE = 30


def say(line: str) -> None:
    """Print a result, once for all ranks."""
    if is_first_rank():
        print(line, flush=True)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class Display:
    """A context in which `update` shows how far some work has come, and `say` still works."""

    def __init__(self) -> None:
        from rich import progress

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            transient=True,
            refresh_per_second=4,
            disable=not (is_first_rank() and sys.stderr.isatty() and sys.stdout.isatty()),
        )
        self._task = self._bar.add_task("", total=None)
        self._line_at = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:  # Stopping prints an empty line into a log.
            self._bar.stop()

    def update(self, what: str, done: float, total: float) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, description=what, completed=done, total=total)
        elif time.monotonic() - self._line_at >= _SECONDS_PER_LINE:
            self._line_at = time.monotonic()
            say(f"{what}  {done / total:.0%}")

    def steps(self, name: str) -> Callable[["Progress"], None]:
        """A `progress` callback of `train` for one model of many, which prints no epochs."""
        return lambda at: self.update(f"{name}: training", at.step, at.steps)

    def trials(self, name: str = "") -> Callable[[str, "Trial | None"], None]:
        """A `progress` callback of `assess`. It prints each radius unless it is one of many."""
        done = 0

        def show(stage: str, trial: "Trial | None") -> None:
            nonlocal done
            done += trial is not None
            if trial is not None and not name:
                say(f"{trial.perturbation.threat!s:>20}: {trial.scores.success_rate:6.1%}")
            # A search tries about ten radii.
            share = min(done, 10) if stage == "attacking" else 11
            self.update(f"{name}: {stage}" if name else stage, share, 12)

        return show

    def training(self, progress: "Progress") -> None:
        """The `progress` callback of `train`."""
        line = f"epoch {progress.epoch}/{progress.epochs}"
        if progress.loss is not None:
            line += f"  loss {progress.loss:.3f}"
        if record := progress.record:
            self._line_at = time.monotonic()
            say(f"{line}  accuracy {record['accuracy']:.1%}  {record['seconds']:.1f} s")
        else:
            self.update(line, progress.step, progress.steps)
