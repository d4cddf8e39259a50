"""Saved runs as one list of models, and which of them may be compared."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from sat_ext.class_names import display_names
from sat_ext.examples import EXAMPLES_FILE, Examples
from sat_ext.records.results import Attack, Entry, Run


@dataclass(eq=False)
class Result:
    """One model under one attack, or under none: an entry of `results.json`."""

    label: str
    """Its name, with as much of its folder as tells it from a namesake."""
    entry: Entry
    run: Run
    folder: Path

    @property
    def attack(self) -> Attack:
        """For those that were attacked. `entry.attack` says whether this one was."""
        assert self.entry.attack is not None
        return self.entry.attack

    @property
    def quality(self) -> float | None:
        """What a defense costs: clean accuracy, or for segmentation mean IoU."""
        return self.entry.mean_iou if self.run.data.dense else self.entry.accuracy

    @property
    def quality_name(self) -> str:
        return "mean IoU" if self.run.data.dense else "accuracy"

    @property
    def robustness(self) -> float | None:
        """`eps_uni` as it is printed: for l-infinity, in grey levels."""
        return self.entry.eps_uni and self.entry.eps_uni * self.attack.unit.factor

    @property
    def ranked(self) -> bool:
        """Whether it has a place on a front."""
        return None not in (self.robustness, self.quality) and self.attack.reliable

    @property
    def marked(self) -> str:
        """The label for a figure of the attack, which must not pass a doubtful one off as sound."""
        return f"(unreliable) {self.label}" if not self.attack.reliable else self.label

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return tuple(map(printable, display_names(self.run.data.class_names)))

    def class_name(self, index: int) -> str:
        """Unlabelled data names none of the model's classes."""
        return self.class_names[index] if 0 <= index < len(self.class_names) else f"class {index}"

    @cached_property
    def examples(self) -> Examples | None:
        path = self.folder / self.entry.folder / EXAMPLES_FILE
        return Examples.load(path) if self.entry.attack and path.is_file() else None

    @cached_property
    def target(self) -> list[int] | None:
        aim = self.examples.target if self.examples else None
        return None if aim is None else aim.ravel().tolist()

    @property
    def data_name(self) -> str:
        return printable(self.run.data.name) + " (validation split)" * self.run.data.validation

    @cached_property
    def trial(self) -> str:
        """In words, how it was attacked."""
        if not (attack := self.entry.attack):
            return "not attacked"
        words = f"{attack.name} attack" + f" in {attack.unit.norm}" * (attack.unit.norm != "linf")
        if self.target and len(self.target) == 1:
            words += f" aimed at “{self.class_name(self.target[0])}”"
        elif attack.targeted:
            words += f" aimed at {'a fixed scene' if self.run.data.dense else 'one class'}"
        if attack.mask:
            words += f" within {PurePath(attack.mask).name}"
        if self.entry.rate is None:
            return printable(f"{words} at a given radius")
        return printable(f"{words}, until the {attack.success_name} is {self.entry.rate:.0%}")


def load(*folders: str | os.PathLike[str]) -> list[Result]:
    """The models of these runs. One that was trained in one and attacked in another is one."""
    results = []
    for path in dict.fromkeys(Path(folder).resolve() for folder in folders):
        if not (run := Run.load(path)).models:
            raise ValueError(f"{path}: its results name no models")
        folder = path if path.is_dir() else path.parent
        results += [Result(printable(entry.name), entry, run, folder) for entry in run.models]
    results = _tightest(_joined(results))
    _tell_apart(results)
    return results


def comparisons(results: Iterable[Result]) -> list[list[Result]]:
    """Groups with the same data, attack, aim and rate. Searches come first, and the largest."""
    groups = _grouped(results, _comparable)
    return sorted(groups, key=lambda g: (not g[0].entry.rate, not g[0].entry.attack, -len(g)))


def headings(groups: Sequence[Sequence[Result]]) -> list[str]:
    """Each group's data and attack. Where two would read the same, it adds what differs."""
    firsts, lines = [group[0] for group in groups], []
    for first in firsts:
        twins = [r for r in firsts if (r.data_name, r.trial) == (first.data_name, first.trial)]
        columns = zip(_particulars(first), *map(_particulars, twins), strict=True)
        apart = "; ".join(own for own, *others in columns if own and len(set(others)) > 1)
        lines.append(printable(f"{first.data_name}, {first.trial}" + f" ({apart})" * bool(apart)))
    return lines


def _particulars(result: Result) -> list[str | None]:
    data, aim = result.run.data, result.attack.aim if result.entry.attack else None
    shape, names = "x".join(map(str, data.shape)), ", ".join(result.class_names[:3])
    classes = f"{len(data.class_names)} classes, from {names}"
    return [data.source, shape, classes, data.id and f"test set {data.id}", aim and f"aim {aim}"]


def require_comparable(results: Sequence[Result]) -> None:
    if len(groups := comparisons(results)) > 1:
        raise ValueError(
            f"these results are not comparable ({' / '.join(headings(groups))}): "
            "take one group of sat_ext.report.comparisons(results)"
        )


def printable(text: object) -> str:
    """File names may hold control characters, and bytes that are no text."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in str(text))


def _grouped(
    results: Iterable[Result], alike: Callable[[Result, Result], bool]
) -> list[list[Result]]:
    groups: list[list[Result]] = []
    for result in results:
        if group := next((g for g in groups if all(alike(result, other) for other in g)), None):
            group.append(result)
        else:
            groups.append([result])
    return groups


def _same_data(a: Result, b: Result) -> bool:
    """By content. Version 1 has no id for that, but a name and sometimes a path."""
    one, other = a.run.data, b.run.data
    if (one.class_names, one.shape) != (other.class_names, other.shape):
        return False
    if one.id and other.id:
        return one.id == other.id
    return a.data_name == b.data_name and len({one.source, other.source} - {None}) < 2


def _comparable(a: Result, b: Result) -> bool:
    aims = {result.attack.aim for result in (a, b) if result.entry.attack} - {None}
    return (a.trial, a.target) == (b.trial, b.target) and len(aims) < 2 and _same_data(a, b)


def _same_model(a: Result, b: Result) -> bool:
    """Version 1 has no ids. There a model is known by its name and its exact accuracy."""
    if a.entry.id and b.entry.id:
        return a.entry.id == b.entry.id
    if a.entry.accuracy != b.entry.accuracy or not _same_data(a, b):
        return False
    if a.entry.history and b.entry.history:
        return a.entry.history == b.entry.history
    one, other = (r.run.arguments.get("weights") or r.run.arguments.get("model") for r in (a, b))
    if b.entry.settings:
        return b.entry.name in PurePath(one or "").parts[-2:]
    return bool(one) and (one, a.entry.name) == (other, b.entry.name)


def _joined(results: list[Result]) -> list[Result]:
    """Give an attacked model the settings and history of its training run, if that is here too."""
    trained, absorbed = [result for result in results if result.entry.settings], set()
    for result in (result for result in results if not result.entry.settings):
        if other := next((other for other in trained if _same_model(result, other)), None):
            learnt = ("name", "parent", "settings", "training_unit", "history", "execution")
            result.entry = result.entry.but(**{key: getattr(other.entry, key) for key in learnt})
            result.label = other.label
            if _same_data(result, other):
                absorbed.add(other)
    return [result for result in results if result.entry.attack or result not in absorbed]


def _tightest(results: list[Result]) -> list[Result]:
    """Of like searches on one model keep the smallest radius, or the weaker attack would win.

    An unreliable one takes a reliable one's place only if it shows that radius to be too large.
    """
    looser = set()
    searches = (result for result in results if result.entry.rate)
    for group in _grouped(searches, lambda a, b: _same_model(a, b) and _comparable(a, b)):
        group.sort(key=lambda result: (not result.attack.reliable, _bounds(result)[1]))
        refuting = [other for other in group if _bounds(other)[2] < _bounds(group[0])[0]]
        best = min(refuting or group[:1], key=lambda result: _bounds(result)[1])
        if rest := [result for result in group if result is not best]:
            where = ", ".join(printable(result.folder.name) for result in rest)
            radii = "; ".join(result.entry.radius(words=True) for result in rest)
            note = f"Also searched in {where}, and left out: {radii}."
            best.entry = best.entry.but(attack=best.attack.but(notes=[*best.attack.notes, note]))
            looser.update(rest)
    return [result for result in results if result not in looser]


def _bounds(result: Result) -> list[float]:
    """`eps_uni` between the ends of its interval. What was not reached is infinite."""
    eps = result.entry.eps_uni
    low, high = result.entry.eps_uni_interval or (eps, eps)
    return [math.inf if value is None else value for value in (low, eps, high)]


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
