"""A mistake or a mishap is one line and no traceback, unless SAT_EXT_DEBUG is set."""

import os
import sys
import warnings
from collections.abc import Callable

import typer

from sat_ext.data import DataNotice

INTERRUPTED = 130


def run_reporting(command: Callable[[], int | None]) -> int:
    """The exit status: 2 for a command line that does not parse, 1 for any other error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataNotice)  # A command prints them with its first lines.
        warnings.showwarning = lambda message, *_, **__: _say("warning", str(message))
        try:
            status = command() or 0
        except typer.TyperException as error:
            if message := error.format_message():  # Empty when the help was printed instead.
                _say("error", message)
            return error.exit_code
        except Exception as error:
            if os.environ.get("SAT_EXT_DEBUG") or (reason := explain(error)) is None:
                raise
            _say("error", reason)
            return 1
    if status == INTERRUPTED:
        _say("interrupted", "run the same command again; training goes on from its checkpoint")
    return status


def explain(error: Exception) -> str | None:
    """The line for an error that the user can mend; None for a fault of the program's."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | TypeError | OSError | ImportError | ArithmeticError):
        return str(error)
    if isinstance(error, MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    ):
        return "out of memory: try a smaller batch or image size"
    return None


def _say(kind: str, message: str) -> None:
    print(f"{kind}: {' '.join(message.split())}", file=sys.stderr)
