"""Telling the user what a reader left out or took for granted."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_GIVEN: ContextVar[list[str]] = ContextVar("notices")


class DataNotice(UserWarning):
    """Warns of one of `Splits.notices`. Filter it out where `Splits.describe()` is printed."""


def notice(text: str) -> None:
    _GIVEN.get([]).append(text)
    warnings.warn(text, DataNotice, stacklevel=2)


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    token = _GIVEN.set([])
    try:
        yield _GIVEN.get()
    finally:
        _GIVEN.reset(token)
