"""A run's folder: whose it is, and the checkpoint from which the run goes on."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sat_ext.data import Split, Splits, TensorSplit
from sat_ext.evaluation.outputs import holding
from sat_ext.files import write_json
from sat_ext.records.folder import CHECKPOINT_FILE
from sat_ext.records.record import difference
from sat_ext.records.results import RESULTS_FILE, Run
from sat_ext.records.tensors import TensorFormat, checksum
from sat_ext.runtime import ranks
from sat_ext.training.settings import Settings

HISTORY_FILE = "history.json"
_FORMAT = TensorFormat(
    "checkpoint", [lambda facts: facts | {"run": {"norm": "linf"} | facts["run"]}], one_entry=True
)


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
    return asdict(settings) | {
        "initial weights": checksum(model.state_dict().values()),
        "training data": fingerprint(data.train),
        "test data": fingerprint(data.test),
    }


def fingerprint(split: Split) -> list[int]:
    return [len(split), checksum(_contents(split))]


def data_begun_with(folder: str | os.PathLike[str]) -> list[Any]:
    """The fingerprints of the training splits of the run in a folder, or of a sweep's runs."""
    found = []
    for path in (*Path(folder).glob(CHECKPOINT_FILE), *Path(folder).glob(f"*/{CHECKPOINT_FILE}")):
        with suppress(ValueError):  # Damage is reported when the run is opened.
            found += [facts["run"]["training data"]] if (facts := _FORMAT.read_facts(path)) else []
    # A sweep's starting model may have been measured and never trained.
    for path in Path(folder).glob(f"*/*/{RESULTS_FILE}"):
        with suppress(ValueError, KeyError):
            found.append((Run.load(path.parent).identity or {})["starting training data"])
    return ranks.first_rank_value(found)


def _contents(split: Split) -> Iterable[Tensor]:
    if isinstance(split, TensorSplit):
        return split.images.permute(0, 2, 3, 1), split.labels
    # Reading all of a streamed split would take as long as an epoch.
    return (part for i in range(0, len(split), -(-len(split) // 64)) for part in split.read(i))


class RunFolder:
    """Only the first rank touches the disk, so machines need not share one."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self._identity = path, identity

    @contextmanager
    def open(self) -> Iterator[tuple[Position, dict[str, Tensor]]]:
        """Hold the folder, and yield where the run stood and its state there (empty if new)."""
        with holding(self.path, "train"):
            found: list[Any] = [None]
            if ranks.rank() == 0:
                try:
                    found[0] = self._read()
                except (ValueError, OSError) as error:
                    found[0] = error  # Or the other ranks would report a lost connection.
            found = ranks.first_rank_value(found)
            if isinstance(found[0], Exception):
                raise found[0]
            yield found.pop()

    def save(self, position: Position, state: dict[str, Tensor]) -> None:
        if ranks.rank() == 0:
            _FORMAT.write(
                self.path / CHECKPOINT_FILE, state, {"run": self._identity, **vars(position)}
            )

    def save_history(self, history: list[dict[str, Any]]) -> None:
        if ranks.rank() == 0:
            write_json(self.path / HISTORY_FILE, {"format_version": 1, "history": history})

    def _read(self) -> tuple[Position, dict[str, Tensor]]:
        path = self.path / CHECKPOINT_FILE
        position = Position()
        state: dict[str, Tensor] = {}
        if path.exists():
            state, facts = _FORMAT.read(path)
            if other := difference(facts.pop("run"), self._identity):
                raise FileExistsError(
                    f"{self.path} holds a different run (other {other}); choose another folder"
                )
            position = Position(**facts)
        elif taken := [*sorted(self.path.glob("[!.]*.safetensors")), *self.path.glob(RESULTS_FILE)]:
            raise FileExistsError(
                f"{self.path} holds the {taken[0].name} of a different run; choose another folder"
            )
        return position, state
