"""A run's results as plain values. `sat_ext.records.results` has them typed."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sat_ext.files import write_json
from sat_ext.records.record import difference
from sat_ext.records.results import RESULTS_FILE, Run


def read_results(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The results in a run's folder, or in the file itself, in today's format."""
    return Run.load(path).to_json()


@contextmanager
def claimed(folder: Path, command: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Take a folder for a run, unless it holds another's files.

    Until the run has results, a note says whose files these are, so that it can be run again.
    """
    recorded = json.loads(json.dumps(arguments, default=str))
    run = {"format_version": 1, "command": command, "arguments": recorded}
    note = folder / "unfinished.json"

    def unfinished() -> bool:
        return any(folder.glob("*.safetensors")) and not (folder / RESULTS_FILE).exists()

    if (folder / RESULTS_FILE).exists():
        found = read_results(folder)
        if found["command"] != command or difference(
            {"norm": "linf"} | found.get("arguments", {}), recorded
        ):
            raise FileExistsError(f"{folder} holds the results of another run: choose a new folder")
    elif unfinished() and not (note.exists() and json.loads(note.read_bytes()) == run):
        raise FileExistsError(f"{folder} holds files of another run: choose a new folder")
    write_json(note, run)
    try:
        yield
    finally:
        if not unfinished():
            note.unlink(missing_ok=True)
