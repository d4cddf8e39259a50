"""`results.json`: what a command measured, and all that a report is drawn from."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sat_ext.files import write_file

if TYPE_CHECKING:
    from sat_ext.data import Splits

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
_UNFINISHED_FILE = "unfinished.json"


def write_results(
    folder: str | os.PathLike[str],
    command: str,
    data: "Splits",
    models: Sequence[Mapping[str, Any]],
    **more: Any,
) -> dict[str, Any]:
    """Write `folder/results.json` and return what it holds. `more` goes in at the top level."""
    described = ("name", "class_names", "dense", "shape", "palette", "validation")
    results = {
        "format_version": FORMAT_VERSION,
        "command": command,
        "data": {key: getattr(data, key) for key in described},
        "models": list(models),
        **more,
    }
    write_json(Path(folder) / RESULTS_FILE, results)
    return read_results(folder)


@contextmanager
def claimed(folder: Path, command: str, arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Take a folder for a run, unless it holds another's files. Yields `arguments` as JSON.

    Until the run has results, a note says whose files these are, so that it can be run again.
    """
    recorded = json.loads(json.dumps(arguments, default=str))
    run = {"format_version": FORMAT_VERSION, "command": command, "arguments": recorded}
    note = folder / _UNFINISHED_FILE

    def unfinished() -> bool:
        return any(folder.glob("*.safetensors")) and not (folder / RESULTS_FILE).exists()

    if (folder / RESULTS_FILE).exists():
        found = read_results(folder)
        if (found.get("command"), found.get("arguments", {})) != (command, recorded):
            raise FileExistsError(f"{folder} holds the results of another run: choose a new folder")
    elif unfinished() and not (note.exists() and json.loads(note.read_bytes()) == run):
        raise FileExistsError(f"{folder} holds files of another run: choose a new folder")
    write_json(note, run)
    try:
        yield recorded
    finally:
        if not unfinished():
            note.unlink(missing_ok=True)


def read_results(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The results in a run's folder, or in the file itself."""
    path = Path(path) / RESULTS_FILE if Path(path).is_dir() else Path(path)
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: not readable as JSON: {error}") from error
    if not isinstance(results, dict) or "format_version" not in results:
        raise ValueError(f"{path}: not a results file of sat_ext")
    if results["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {results['format_version']}, "
            f"and this sat_ext reads version {FORMAT_VERSION}"
        )
    if not (isinstance(results.get("data"), dict) and isinstance(results.get("models"), list)):
        raise ValueError(f"{path}: its data or its models are missing")
    return results


def success_name(attack: Mapping[str, Any]) -> str:
    """What the `success_rate` of an entry's attack counts."""
    if attack["targeted"]:
        return "agreement with the target"
    return "fooling rate" if attack["scores"]["accuracy"] is None else "error rate"


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    """Atomically, and as strict JSON: NaN and the infinities become null."""
    strict = json.loads(json.dumps(contents), parse_constant=lambda _: None)
    write_file(path, f"{json.dumps(strict, indent=1)}\n".encode())
