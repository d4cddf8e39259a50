"""Saved runs as one list of models, and which of them may be compared."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from sat_ext.data import display_names
from sat_ext.examples import EXAMPLES_FILE, Examples
from sat_ext.results import read_results, success_name


@dataclass(eq=False)
class Result:
    """One model under one attack, or under none: an entry of `results.json`."""

    label: str
    """Its name, with as much of its folder as tells it from a namesake."""
    entry: dict[str, Any]
    run: Mapping[str, Any]
    """The whole file."""
    folder: Path
    """The run's."""

    @property
    def data(self) -> Mapping[str, Any]:
        return self.run["data"]

    @property
    def arguments(self) -> Mapping[str, Any]:
        return self.run.get("arguments", {})

    @property
    def settings(self) -> Mapping[str, Any]:
        """Of its training; empty if they are unknown."""
        return self.entry.get("settings") or {}

    @property
    def attack(self) -> Mapping[str, Any]:
        """Empty if it was only trained."""
        return self.entry.get("attack") or {}

    @property
    def quality(self) -> float | None:
        """What a defense costs: clean accuracy, or for segmentation mean IoU."""
        return self.entry.get("mean_iou" if self.data["dense"] else "accuracy")

    @property
    def quality_name(self) -> str:
        return "mean IoU" if self.data["dense"] else "accuracy"

    @property
    def success_name(self) -> str:
        return success_name(self.attack)

    @property
    def levels(self) -> float | None:
        """`eps_uni` in grey levels."""
        return None if self.entry.get("eps_uni") is None else self.entry["eps_uni"] * 255

    @property
    def ranked(self) -> bool:
        """Whether it has a place on a front."""
        return None not in (self.levels, self.quality) and self.attack.get("reliable", True)

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return tuple(map(printable, display_names(self.data["class_names"])))

    def class_name(self, index: int) -> str:
        """Unlabelled data names none of the model's classes."""
        return self.class_names[index] if 0 <= index < len(self.class_names) else f"class {index}"

    @cached_property
    def examples(self) -> Examples | None:
        path = self.folder / self.entry.get("folder", "") / EXAMPLES_FILE
        return Examples.load(path) if self.attack and path.is_file() else None

    @property
    def data_name(self) -> str:
        split = " (validation split)" if self.data.get("validation") else ""
        return printable(self.data["name"]) + split

    @property
    def method(self) -> str:
        """The attack that was asked for, even if plain noise then beat it."""
        method = self.attack.get("name") or self.attack["method"]
        return self.arguments.get("method", "portfolio") if method == "noise" else method

    @cached_property
    def trial(self) -> str:
        """In words, how it was attacked."""
        if not self.attack:
            return "not attacked"
        words = f"{self.method} attack"
        if self.attack["targeted"]:
            target = None if self.examples is None else self.examples.target
            aim = "a fixed scene" if self.data["dense"] else "one class"
            if target is not None and target.size == 1:
                aim = f"“{self.class_name(target.item())}”"
            words += f" aimed at {aim}"
        if mask := self.attack.get("mask") or self.arguments.get("mask"):
            words += f" within {PurePath(mask).name}"
        if "rate" not in self.entry:
            return printable(f"{words} at a given radius")
        return printable(f"{words}, until the {self.success_name} is {self.entry['rate']:.0%}")

    @cached_property
    def conditions(self) -> Hashable:
        """Equal for results whose numbers mean the same."""
        target = None if self.examples is None else self.examples.target
        scene = None if target is None else target.tobytes()
        return _data_key(self), self.data_name, self.trial, scene


def load(*folders: str | os.PathLike[str]) -> list[Result]:
    """The models of these runs. One that was trained in one and attacked in another is one."""
    results = []
    for path in dict.fromkeys(Path(folder).resolve() for folder in folders):
        run = read_results(path)
        if not (run["models"] and all(isinstance(e, dict) and "name" in e for e in run["models"])):
            raise ValueError(f"{path}: its results name no models")
        folder = path if path.is_dir() else path.parent
        results += [Result(printable(e["name"]), dict(e), run, folder) for e in run["models"]]
    results = _tightest(_joined(results))
    _tell_apart(results)
    return results


def comparisons(results: Iterable[Result]) -> list[list[Result]]:
    """Groups with the same data, attack, aim and rate. Searches come first, and the largest."""
    groups = defaultdict(list)
    for result in results:
        groups[result.conditions].append(result)
    return sorted(
        groups.values(), key=lambda g: ("rate" not in g[0].entry, not g[0].attack, -len(g))
    )


def require_comparable(results: Sequence[Result]) -> None:
    kinds = [f"{group[0].data_name}, {group[0].trial}" for group in comparisons(results)]
    if len(kinds) > 1:
        raise ValueError(
            f"these results are not comparable ({'; '.join(kinds)}): "
            "take one group of sat_ext.report.comparisons(results)"
        )


def printable(text: object) -> str:
    """File names may hold control characters, and bytes that are no text."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in str(text))


def _data_key(result: Result) -> Hashable:
    data = result.data
    return data["name"], tuple(data["class_names"]), tuple(data["shape"])


def _joined(results: list[Result]) -> list[Result]:
    """Give an attacked model the settings and history of its training run, if that is here too.

    Folders move and recorded paths are relative, so a run is known by its name and exact accuracy.
    """
    trained, absorbed = [result for result in results if result.settings], set()
    for result in results:
        source = result.arguments.get("weights") or result.arguments.get("model")
        if result.settings or not source:
            continue
        for other in trained:
            if (
                other.entry["name"] in PurePath(source).parts[-2:]
                and _data_key(other) == _data_key(result)
                and other.entry.get("accuracy") == result.entry.get("accuracy")
            ):
                result.entry |= {k: other.entry.get(k) for k in ("name", "settings", "history")}
                result.label = other.label
                absorbed.add(other)
                break
    return [result for result in results if result.attack or result not in absorbed]


def _tightest(results: list[Result]) -> list[Result]:
    """Of two like searches on one model keep the smaller radius, or the weaker attack would win."""
    searches = defaultdict(list)
    for result in results:
        entry, given = result.entry, result.arguments
        origin = entry.get("history") or given.get("weights") or given.get("model")
        if "rate" in entry and origin:
            searches[result.conditions, entry["name"], entry["accuracy"], str(origin)].append(
                result
            )
    looser = set()
    for group in searches.values():
        best, *rest = sorted(group, key=lambda r: math.inf if r.levels is None else r.levels)
        if rest:
            where = ", ".join(printable(result.folder.name) for result in rest)
            note = f"Also searched in {where}, which found no smaller radius and is left out."
            best.entry["attack"] = {**best.attack, "notes": [*best.attack["notes"], note]}
            looser.update(rest)
    return [result for result in results if result not in looser]


def _tell_apart(results: list[Result]) -> None:
    namesakes = defaultdict(list)
    for result in results:
        namesakes[result.label].append(result)
    for name, group in namesakes.items():
        folders = {result.folder for result in group}
        depth = 1
        while len({folder.parts[-depth:] for folder in folders}) < len(folders):
            depth += 1
        for result in group if len(folders) > 1 else ():
            place = printable(PurePath(*result.folder.parts[-depth:]).as_posix())
            result.label = place if result.folder.name == name else f"{name} ({place})"
