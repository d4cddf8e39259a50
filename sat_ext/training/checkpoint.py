"""A run's folder: whose it is, and the checkpoint from which the run goes on."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sat_ext.data import Split, Splits, TensorSplit
from sat_ext.files import write_file
from sat_ext.models import MODEL_FILE
from sat_ext.results import RESULTS_FILE, write_json
from sat_ext.runtime import ranks
from sat_ext.training.settings import Settings

FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.safetensors"
HISTORY_FILE = "history.json"


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    """Steps taken, over all epochs."""
    loss_sum: float = 0.0
    seconds: float = 0.0
    """This and `loss_sum` are of the unfinished epoch."""
    history: list[dict[str, Any]] = field(default_factory=list)


def identify(model: nn.Module, data: Splits, settings: Settings) -> dict[str, Any]:
    """What two calls have in common if they are the same run."""
    identity = asdict(settings) | {
        "initial weights": checksum(model.state_dict().values()),
        "training data": [len(data.train), checksum(_contents(data.train))],
        "test data": [len(data.test), checksum(_contents(data.test))],
    }
    return json.loads(json.dumps(identity))


def _contents(split: Split) -> Iterable[Tensor]:
    if isinstance(split, TensorSplit):
        return split.images.permute(0, 2, 3, 1), split.labels
    # Reading all of a streamed split would take as long as an epoch.
    return (part for i in range(0, len(split), -(-len(split) // 64)) for part in split.read(i))


def checksum(tensors: Iterable[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


class RunFolder:
    """Only the first rank touches the disk, so machines need not share one."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self._identity = path, identity

    @contextmanager
    def open(self) -> Iterator[tuple[Position, dict[str, Tensor]]]:
        """Hold the folder, and yield where the run stood and its state there (empty if new)."""
        with ExitStack() as stack:
            found: list[Any] = [None]
            if ranks.rank() == 0:
                try:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(_locked(self.path))
                    found[0] = self._read()
                except (ValueError, OSError) as error:
                    found[0] = error  # Or the other ranks would report a lost connection.
            found = ranks.first_rank_value(found)
            if isinstance(found[0], Exception):
                raise found[0]
            yield found.pop()

    def save(self, position: Position, state: dict[str, Tensor]) -> None:
        if ranks.rank() == 0:
            run = {"format_version": FORMAT_VERSION, "run": self._identity, **asdict(position)}
            plain = torch.contiguous_format
            tensors = {k: v.to("cpu", copy=True, memory_format=plain) for k, v in state.items()}
            contents = safetensors.torch.save(tensors, {"sat_ext": json.dumps(run)})
            write_file(self.path / CHECKPOINT_FILE, contents)

    def save_history(self, history: list[dict[str, Any]]) -> None:
        if ranks.rank() == 0:
            contents = {"format_version": FORMAT_VERSION, "history": history}
            write_json(self.path / HISTORY_FILE, contents)

    def _read(self) -> tuple[Position, dict[str, Tensor]]:
        path = self.path / CHECKPOINT_FILE
        position = Position()
        state: dict[str, Tensor] = {}
        if path.exists():
            identity, position, state = _read_checkpoint(path)
            if differing := [
                k for k, v in self._identity.items() if ({"norm": "linf"} | identity).get(k) != v
            ]:
                key = differing[0]
                values = f": {identity.get(key)}, not {self._identity[key]}" * (" " not in key)
                raise FileExistsError(
                    f"{self.path} holds a different run (other {key}{values}); "
                    "choose another folder"
                )
        elif taken := [*self.path.glob("[!.]*.safetensors"), *self.path.glob(RESULTS_FILE)]:
            raise FileExistsError(
                f"{self.path} holds the {taken[0].name} of a different run; choose another folder"
            )
        for name in (CHECKPOINT_FILE, HISTORY_FILE, MODEL_FILE, RESULTS_FILE):
            for left_by_a_kill in self.path.glob(f".{name.replace('.', '.????????.tmp.')}"):
                left_by_a_kill.unlink()
        return position, state


def _read_checkpoint(path: Path) -> tuple[dict[str, Any], Position, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads((file.metadata() or {})["sat_ext"])
        if (version := stored.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, not {FORMAT_VERSION}")
        identity = stored.pop("run")
        return identity, Position(**stored), safetensors.torch.load(path.read_bytes())
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path}: not a readable checkpoint: {error}") from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep a second run out. The system frees the lock however the process ends."""
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is not writable")
    if os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"{folder} is in use by another run") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)
