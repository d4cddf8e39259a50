"""`results.json`: what a command measured, and all that a report is drawn from.

docs/formats.md says what each field holds.
"""

import json
import os
from pathlib import Path

from pydantic import Field

from sat_ext.files import write_json
from sat_ext.records.record import Record, within
from sat_ext.records.versions import Json, upgraded
from sat_ext.units import GREY_LEVELS, Unit

RESULTS_FILE = "results.json"
DEFAULT_LOSS = 0.05


class Data(Record):
    name: str
    class_names: list[str]
    dense: bool
    shape: list[int]
    palette: list[list[int]] | None = None
    validation: bool = False
    id: str | None = None
    """A checksum of the test split. Version 1 has none."""
    source: str | None = None
    """Where it was read from, with the options that were not the defaults."""
    notices: list[str] = Field([])


class Scores(Record):
    images: int
    accuracy: float | None = None
    success_rate: float
    interval: list[float]
    fooling_rate: float | None = None
    mean_iou: float | None = None
    predicted: list[int] = Field([])
    entropy: float | None = None


class Point(Record):
    eps: float
    rate: float
    interval: list[float]
    noise_rate: float


class Attack(Record):
    name: str
    """The attack that was asked for. `method` is `noise` if plain noise then beat it."""
    method: str
    eps: float
    """The saved perturbation's radius. For 8-bit images it is `eps_uni` rounded up."""
    unit: Unit
    targeted: bool
    target: str | None = None
    mask: str | None = None
    aim: str | None = None
    """A checksum of the target and the mask, which their names do not determine."""
    reliable: bool
    notes: list[str]
    evaluations: int = 0
    execution: str | None = None
    seconds: float | None = None
    scores: Scores
    clean: Scores
    noise_rate: float
    curve: list[Point]

    @property
    def success_name(self) -> str:
        """What `scores.success_rate` counts."""
        if self.targeted:
            return "agreement with the target"
        return "fooling rate" if self.scores.accuracy is None else "error rate"

    @property
    def doubts(self) -> str:
        """Why it is unreliable, if it is."""
        reasons = [note for note in self.notes if note.startswith("Unreliable")]
        return " ".join(reasons) or "Unreliable: a stronger attack may exist." * (not self.reliable)


class Rung(Record):
    sharedness: int | None
    rate: float


class Ladder(Record):
    eps: float
    images: int
    rungs: list[Rung]


class Pgd(Record):
    eps: float
    images: int
    accuracy: float


class Training(Record):
    """The settings that reports read. The others are kept as they were stored."""

    defense: str
    eps: float
    sigma: float | None
    sharedness: int | None


class Epoch(Record):
    epoch: int
    loss: float | None
    accuracy: float | None
    mean_iou: float | None = None
    seconds: float = 0.0


class Entry(Record):
    """One model: how it was trained, how it was attacked, or both."""

    name: str = ""
    id: str | None = None
    """A checksum of its weights, and so the same in every run that holds or measures them."""
    parent: str | None = None
    """The `id` of the weights that its training began with."""
    accuracy: float | None
    mean_iou: float | None = None
    eps_uni: float | None = None
    eps_uni_interval: list[float | None] | None = None
    """Its 95% interval, in which None is an open end. Version 1 has none."""
    rate: float | None = None
    """The success for which `eps_uni` was sought, if it was."""
    settings: Training | None = None
    training_unit: Unit = GREY_LEVELS
    history: list[Epoch] = Field([])
    execution: str | None = None
    attack: Attack | None = None
    ladder: Ladder | None = None
    pgd: Pgd | None = None
    folder: str = ""
    baseline: bool = False

    def measured(self, measurement: "Entry") -> "Entry":
        """This training's entry, with the results of attacking its model."""
        return Entry.parse(self.to_json() | measurement.to_json())

    def unmeasured(self) -> "Entry":
        measured = {"rate", "eps_uni_interval", "attack", "ladder", "pgd"}
        kept = self.model_dump(exclude_unset=True, exclude=measured)
        return Entry.parse(kept | {"eps_uni": None})

    def radius(self, words: bool = False) -> str:
        """`eps_uni`, or the radius that was given, and whether it is unreliable."""
        assert self.attack is not None
        shown = self.attack.unit.format if words else self.attack.unit.number
        eps = self.eps_uni if self.rate else self.attack.eps
        found = "not reached" if eps is None else shown(eps)
        return found if self.attack.reliable else f"{found} (unreliable)"

    def interval(self) -> str:
        """That of `eps_uni` in words, if there is one."""
        if not (self.attack and self.eps_uni and self.eps_uni_interval):
            return ""
        (low, high), number = self.eps_uni_interval, self.attack.unit.number
        return number(low or 0) + (" or more" if high is None else f" to {number(high)}")

    @property
    def rounded_up(self) -> bool:
        """Whether the saved perturbation is visibly larger than `eps_uni`, to survive 8 bits."""
        if not (self.attack and self.eps_uni):
            return False
        return self.attack.unit.number(self.attack.eps) != self.attack.unit.number(self.eps_uni)


class Failure(Record):
    name: str
    error: str


class Run(Record):
    command: str
    data: Data
    models: list[Entry]
    arguments: Json = Field({})
    identity: Json = Field({})
    """All that decided the measurement, by which a later command knows whether it still holds."""
    max_accuracy_loss: float = DEFAULT_LOSS
    failures: list[Failure] = Field([])

    def to_json(self) -> Json:
        return {"format_version": len(_MIGRATIONS) + 1} | super().to_json()

    def save(self, folder: Path) -> None:
        write_json(folder / RESULTS_FILE, self.to_json())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Run":
        """From a run's folder, or from the file itself."""
        path = Path(path, RESULTS_FILE) if Path(path).is_dir() else Path(path)
        with within(path):
            match json.loads(path.read_bytes()):
                case {"format_version": version, "data": dict(), "models": list()} as stored:
                    del stored["format_version"]
                    return cls.parse(upgraded(stored, version, _MIGRATIONS))
                case _:
                    raise ValueError("not a results file of sat_ext")


def unusual(options: Json) -> Json:
    """Without those that say what leaving them out would say."""
    usual = {"held_out": 0.2, "split_seed": 0, "validation": False, "norm": "linf"}
    return {key: value for key, value in options.items() if value not in (None, usual.get(key))}


def data_source(data: str, options: Json) -> str:
    """In words, where data is and how it was read."""
    return ", ".join([os.path.normpath(data), *(f"{k} {v}" for k, v in unusual(options).items())])


def _add_norms(run: Json) -> Json:
    """Version 1 knew only l-infinity, and left it to readers to look up the arguments."""
    given, identity = run.get("arguments", {}), run.get("identity")
    if "data" in given:
        options = {key: given.get(key) for key in ("void", "held_out", "split_seed")}
        run["data"]["source"] = data_source(given["data"], options)
    for entry in run["models"]:
        if attack := isinstance(entry, dict) and entry.get("attack"):
            found = attack.get("method")
            asked = given.get("method", "portfolio") if found == "noise" else found
            aim = {key: given.get(key) for key in ("target", "mask")}
            entry["attack"] = {"name": asked, "unit": vars(GREY_LEVELS), **aim} | attack
    if identity:
        identity |= dict.fromkeys(("norm", "starting norm", "attack norm"), "linf")
        identity["goal"] = run["models"][0]["rate"]
    return run


_MIGRATIONS = (_add_norms,)
