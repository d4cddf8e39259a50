"""Writing a file so that a crash or a full disk leaves the previous one intact."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

LEFT_BY_A_KILL = f".*.{'[0-9a-f]' * 8}.tmp.*"
"""Matches the temporary files of `write_file`."""


def write_file(path: str | os.PathLike[str], contents: bytes) -> None:
    """Replace `path` atomically, creating missing folders. An error names `path`."""
    path = Path(path)
    temporary = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.tmp{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(contents)
            _sync(temporary, os.O_RDWR)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        # The rename is durable only once the folder is, and Windows cannot open a folder.
        if os.name == "posix":
            _sync(path.parent, os.O_RDONLY)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_json(path: str | os.PathLike[str], contents: Any) -> None:
    write_file(path, f"{json.dumps(plain_json(contents), indent=1)}\n".encode())


def plain_json(contents: Any) -> Any:
    """As strict JSON holds it: tuples are lists, paths are text, and NaN and infinity are None."""
    return json.loads(json.dumps(contents, default=os.fspath), parse_constant=lambda _: None)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
