"""Showing long work: a bar on a terminal, plain lines in a log, nothing on the other ranks."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from sat_ext.runtime import meter
from sat_ext.runtime.meter import Meter

if TYPE_CHECKING:
    from sat_ext.evaluation.robustness import Trial
    from sat_ext.training.loop import Progress

_TICK = 0.25
# In seconds. A log's lines come soon at first, and then at twice the distance each time.
_FIRST_LINE, _SLOWEST_LINES = 2, 30
# The pace is that of the last minute, once a second of work has been seen.
_WINDOW, _LEAST_WINDOW = 60, 1


def say(line: str) -> None:
    """Print a result, once for all ranks."""
    if is_first_rank():
        print(f"{line}\n", end="", flush=True)  # One write, since the display has its own thread.


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say_trial(trial: "Trial") -> None:
    say(f"{trial.perturbation.threat!s:>20}: {trial.scores.success_rate:6.1%}")


class Status:
    """Puts a meter into words. It is told the time, in seconds since the command began."""

    def __init__(self) -> None:
        self._meter: Meter | None = None
        self._seen: deque[tuple[float, float]] = deque()

    def line(self, now: float, job: Meter | None, idle: str) -> str:
        if job is None or not job.done:
            return f"{job.stage if job else idle}, {duration(now)} so far"
        if job is not self._meter:
            self._meter, self._seen = job, deque()
        self._seen.append((now, job.done))
        # Two different counts stay, however rarely a slow model reports.
        while now - self._seen[0][0] > _WINDOW and self._seen[0][1] <= self._seen[1][1] < job.done:
            self._seen.popleft()
        then, before = self._seen[0]
        words = f"{job.stage} {job.share:.0%}" if job.share else job.stage
        words += f", {duration(now)} so far"
        if now - then < _LEAST_WINDOW or job.done == before or not job.left:
            return words
        left = duration(max(job.left * (now - then) / (job.done - before), 1))
        return f"{words}, {'about' if job.known else 'at least'} {left} left"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class Display:
    """A context that shows the work within it, and in which `say` still works.

    It looks at the meters from a thread of its own, so it moves even while a library is imported.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        from rich import progress

        self.idle = "loading"
        """What to say while no job is under way."""
        self._clock, self._began, self._status = clock, clock(), Status()
        self._line_at, self._pause = 0.0, _FIRST_LINE
        self._training: Meter | None = None
        self._run = self._rest = ""
        self._bar = progress.Progress(
            progress.BarColumn(16),
            progress.TextColumn("{task.description}", markup=False),
            transient=True,
            auto_refresh=False,
            disable=not (is_first_rank() and sys.stderr.isatty() and sys.stdout.isatty()),
        )
        self._task = self._bar.add_task(self.idle, total=1)

    def __enter__(self) -> Self:
        self._stack, stop = ExitStack(), threading.Event()
        self._jobs = self._stack.enter_context(meter.watching())
        if not self._bar.disable:  # Stopping it prints an empty line into a log.
            # Each update of a download's own bar becomes a line above ours.
            os.environ.setdefault("TQDM_MININTERVAL", "5")
            self._stack.enter_context(self._bar)

        def keep_ticking() -> None:
            while not stop.wait(_TICK):
                self.tick()

        (thread := threading.Thread(target=keep_ticking, daemon=True)).start()
        self._stack.callback(thread.join)
        self._stack.callback(stop.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def tick(self) -> None:
        now, (job, *_) = self._clock() - self._began, (*self._jobs[-1:], self._training)
        line = self._run + self._status.line(now, job, self.idle) + self._rest
        if not self._bar.disable:
            share = job.share if job else 0
            self._bar.update(self._task, description=line, completed=share, refresh=True)
        elif now - self._line_at >= self._pause:
            self._line_at, self._pause = now, min(2 * self._pause, _SLOWEST_LINES)
            say(line)

    def runs(self, names: Sequence[str], finished: Sequence[str] = ()) -> Iterator[str]:
        """Take the next name as each of several runs begins. They then tell how long one takes."""
        seconds: list[float] = []
        for number, name in enumerate(names, 1):
            rest, began = sum(later not in finished for later in names[number:]), self._clock()
            self._run, self._training = f"{number}/{len(names)} {name}: ", None
            self._rest = f"; {rest} more to run" * bool(rest)
            if rest and seconds:
                self._rest += f", about {duration(rest * sum(seconds) / len(seconds))}"
            yield name
            seconds += [self._clock() - began] * (name not in finished)

    def steps(self, progress: "Progress", then_attacks: bool = True) -> None:
        """A `progress` callback of `train` that prints no epochs."""
        stages: dict[str, float | None] = {"training": progress.steps}
        job = self._training or Meter(stages | ({"attacking": None} if then_attacks else {}))
        job.done = progress.step
        self._training = job if progress.step < progress.steps else None

    def training(self, progress: "Progress", then_attacks: bool = True) -> None:
        """One that does."""
        self.steps(progress, then_attacks)
        line = f"epoch {progress.epoch}/{progress.epochs}"
        if progress.loss is not None:
            line += f"  loss {progress.loss:.3f}"
        self._run = f"{line}: " * bool(self._training)
        if record := progress.record:
            say(f"{line}  accuracy {record['accuracy']:.1%}  {record['seconds']:.1f} s")
