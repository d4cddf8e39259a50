"""An output folder is ours or it is refused, and one command holds it at a time."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from sat_ext.files import LEFT_BY_A_KILL, plain_json, write_json
from sat_ext.records.record import Record, difference
from sat_ext.records.results import Run, unusual
from sat_ext.records.versions import Json

MARK_FILE = "sat_ext.json"
"""It says whose the folder is. The readers of data pass over a folder that holds it."""
CHECKPOINT_FILE = "checkpoint.safetensors"
REPORT_FILE = "report.html"
_LOCK_FILE = ".sat_ext.lock"
# A shell or a cluster's scheduler makes its log before the command starts.
_LOGS = (".log", ".out", ".err")


class Owner(Record):
    format_version: Literal[1] = 1
    command: str
    arguments: Json


@contextmanager
def claimed(
    folder: Path,
    command: str,
    arguments: Mapping[str, Any] | None = None,
    *,
    first_rank: bool = True,
    share: Callable[[Any], Any] = lambda outcome: outcome,
) -> Iterator[None]:
    """Hold a folder that is new, or that this command has written with these arguments.

    Of several processes only the first touches the disk, and `share` tells the others its error.
    """
    with ExitStack() as stack:
        refusal = None
        try:
            if first_rank:
                if not (folder / _LOCK_FILE).exists():  # Not even a lock is left in a user's.
                    require_ours(folder, command, arguments)
                stack.enter_context(locked(folder))
                require_ours(folder, command, arguments)
                owner = Owner(format_version=1, command=command, arguments=dict(arguments or {}))
                write_json(folder / MARK_FILE, owner.to_json())
        except OSError as error:
            refusal = error
        if refusal := share(refusal):
            raise refusal
        yield


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock however the process ends. A folder left empty is not kept."""
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK_FILE, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"{folder} is in use by another command") from None
    with lock:
        for path in folder.glob(LEFT_BY_A_KILL):
            path.unlink()
        try:
            yield
        finally:
            with suppress(OSError):
                if not _contents(folder):
                    (folder / MARK_FILE).unlink(missing_ok=True)
                    (folder / _LOCK_FILE).unlink()
                    if new:
                        folder.rmdir()


def require_ours(folder: Path, command: str, arguments: Mapping[str, Any] | None = None) -> None:
    """Raise `FileExistsError` unless `command` may write there. This writes nothing."""
    contents = _contents(folder)
    try:
        owner = _owner(folder) if contents or (folder / MARK_FILE).exists() else None
    except (ValueError, FileNotFoundError) as error:
        raise FileExistsError(
            f"{folder} holds files that no run of sat_ext claims, such as "
            f"{min(contents, default=MARK_FILE)}: choose a new or empty folder"
        ) from error
    if owner is None or not contents:
        return
    other = f"command: {owner.command}, not {command}" * (owner.command != command)
    if not other and arguments:
        old, new = _essence(owner.arguments), _essence(arguments)
        other = difference(old, dict.fromkeys(old) | new) or ""
    if other:
        raise FileExistsError(f"{folder} holds another run ({other}): choose a new folder")


def is_our_page(path: Path) -> bool:
    return path.is_file() and b"Drawn by <code>sat-ext report</code>" in path.read_bytes()


def _owner(folder: Path) -> Owner:
    """The first release left no mark, so its folders are known by what it wrote."""
    for name in (MARK_FILE, "unfinished.json"):
        if (folder / name).exists():
            return Owner.parse(json.loads((folder / name).read_bytes()))
    if not (folder / "results.json").exists():
        for command, path in (("train", folder), ("sweep", folder / "pretrained")):
            with suppress(OSError), open(path / CHECKPOINT_FILE, "rb") as file:
                if b'{"__metadata__":{"sat_ext":' in file.read(64):
                    return Owner(command=command, arguments={})
        if is_our_page(folder / REPORT_FILE):
            return Owner(command="report", arguments={})
    run = Run.load(folder)
    return Owner(command=run.command, arguments=run.arguments)


def _contents(folder: Path) -> list[str]:
    names = os.listdir(folder) if folder.exists() else []
    return [n for n in names if n != MARK_FILE and n[0] != "." and not n.endswith(_LOGS)]


def _essence(arguments: Mapping[str, Any]) -> Json:
    """Alike for two ways of saying the same, such as `photos` and `./photos/`."""
    given = unusual(plain_json(dict(arguments)))
    return {key: os.path.normpath(v) if isinstance(v, str) else v for key, v in given.items()}
