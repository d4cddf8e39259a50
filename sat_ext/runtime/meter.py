"""Counting work as it is done, so that a command can say how much is left.

The unit is one image's input gradient, of which a forward pass is half; reading data counts files.
The host counts what it has asked for, and so never waits for a GPU. With nobody `watching`, all of
this does nothing.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
FORWARD = 0.5
# A stage that overruns what it announced is taken to have this share of its work still to do.
_OVERRUN = 0.05


class Meter:
    """One job: its stages in order, each with the work that it expects, or None if unknown."""

    def __init__(self, stages: Mapping[str, float | None]) -> None:
        self.done = 0.0
        self._ahead = dict(stages)
        self.begin(next(iter(stages)))

    def begin(self, stage: str) -> None:
        """The stages before this one are over, however much they had expected."""
        names = list(self._ahead)
        self._ahead = {name: self._ahead[name] for name in names[names.index(stage) :]}
        self.stage, self._begun = stage, self.done

    def expect(self, work: float, more: bool = False) -> None:
        """This stage has `work` to do from now on, or that much `more` than it had said."""
        before = (self._ahead[self.stage] or 0) if more else self.done - self._begun
        self._ahead[self.stage] = before + work

    @property
    def known(self) -> bool:
        return None not in self._ahead.values()

    @property
    def share(self) -> float:
        """How much of this stage is done."""
        spent = self.done - self._begun
        return spent / (spent + self._rest()[0]) if spent and self._rest()[0] else 0.0

    @property
    def left(self) -> float:
        """In this stage and the later ones, as far as they are known."""
        return sum(self._rest())

    def _rest(self) -> list[float]:
        own, *later = self._ahead.values()
        spent = self.done - self._begun
        rest = 0 if own is None else max(own - spent, _OVERRUN * spent)
        return [rest, *(work or 0 for work in later)]


_JOBS: ContextVar[list[Meter] | None] = ContextVar("jobs", default=None)


@contextmanager
def watching() -> Iterator[list[Meter]]:
    """Yields the jobs that are under way at any moment, the innermost last."""
    jobs: list[Meter] = []
    token = _JOBS.set(jobs)
    try:
        yield jobs
    finally:
        _JOBS.reset(token)


@contextmanager
def job(stages: Mapping[str, float | None]) -> Iterator[Meter]:
    watched, meter = _JOBS.get(), Meter(stages)
    jobs = [] if watched is None else watched
    jobs.append(meter)
    try:
        yield meter
    finally:
        jobs.remove(meter)


def spend(work: float) -> None:
    if jobs := _JOBS.get():
        jobs[-1].done += work


def expect(work: float, more: bool = False) -> None:
    """`Meter.expect`, for the innermost job."""
    if jobs := _JOBS.get():
        jobs[-1].expect(work, more)


def counted(stage: str, items: Iterable[Item], count: int) -> Iterator[Item]:
    """`items`, as a job of their own."""
    with job({stage: count}) as meter:
        for item in items:
            meter.done += 1
            yield item
