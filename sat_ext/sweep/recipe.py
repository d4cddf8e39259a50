"""A sweep's recipe, checked as far as it can be without the data. docs/sweeps.md has the format."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_type_hints

from sat_ext.attacks.method import Method
from sat_ext.registry import METHODS
from sat_ext.report.findings import DEFAULT_LOSS
from sat_ext.sweep.shipped import find_recipe
from sat_ext.training.settings import Settings, parse_radius

FORMAT_VERSION = 1
_ANY_FOLDER = ":DIR"
_NUMBER = int | float
_INPUTS: dict[str, Any] = {
    **{"data": str, "model": str, "weights": str, "size": int | list, "mean": list, "std": list},
    **{"void": int, "held_out": float, "split_seed": int, "validation": bool},
}
_TOP = _INPUTS | {
    **{"format_version": int, "max_accuracy_loss": _NUMBER | str},
    **{"pretrain": dict, "train": dict, "grid": dict | list, "attack": dict | list},
}
_ATTACK: dict[str, Any] = {
    **{"method": str | list, "name": str, "options": dict, "target": str | int, "mask": str},
    **{"rate": _NUMBER, "budget": int, "test_images": int, "seed": int},
    **{"analyses": bool, "fast": bool},
}
_KINDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}
_KINDS |= {list: "a list", dict: "a table"}
_SETTINGS = [field.name for field in fields(Settings)]


@dataclass(frozen=True)
class Attack:
    """One measurement of every model."""

    name: str
    method: Method
    target: str | None
    mask: str | None
    plan: dict[str, Any]
    """The other fields of its `Plan`."""

    @property
    def folder(self) -> str:
        return f"{self.name}-targeted" if self.target is not None else self.name


@dataclass(frozen=True)
class Recipe:
    inputs: dict[str, Any]
    """The arguments of `load_for_training`."""
    pretrain: Settings | None
    grid: list[tuple[Settings, tuple[str, ...]]]
    """Every combination, with the keys that its `[grid]` set."""
    attacks: list[Attack]
    max_accuracy_loss: float


def read_recipe(recipe: str | os.PathLike[str], **overrides: Any) -> Recipe:
    """From a shipped recipe's name, or a file. `overrides` that are not None replace top keys."""
    with _within(str(recipe)):
        table = tomllib.loads(find_recipe(recipe).read_text("utf-8-sig"))
        given = {key: value for key, value in overrides.items() if value is not None}
        if str(table.get("data")).endswith(_ANY_FOLDER):
            given["data"] = _filled_in(table["data"], given.get("data"))
        return parse_recipe(table | given)


def _filled_in(blank: str, data: str | None) -> str:
    """A bare folder keeps the recipe's reader, or all of ImageNet would pass for its subset."""
    if data is None:
        raise ValueError(f"say where the data is, with --data DIR (it is read as {blank})")
    return f"{blank.removesuffix(_ANY_FOLDER)}:{data}" if Path(data).expanduser().is_dir() else data


def parse_recipe(table: Mapping[str, Any]) -> Recipe:
    """From what `tomllib` returns. A mistake is a `ValueError` that says where it is."""
    if (version := table.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"it has format version {version!r}, not {FORMAT_VERSION}")
    _check(table, _TOP)
    for key in ("data", "model", "grid"):
        if not table.get(key):
            raise ValueError(f"{key} is missing")
    for key, kind in (("size", int), ("mean", _NUMBER), ("std", _NUMBER)):
        for number in _listed(table.get(key, [])):
            _check({key: number}, {key: kind})
    inputs = {k: tuple(v) if isinstance(v, list) else v for k, v in table.items() if k in _INPUTS}

    pretrain = None
    if "pretrain" in table:
        with _within("[pretrain]"):
            pretrain = _settings({"defense": "none"} | table["pretrain"])
    with _within("[train]"):
        common = table.get("train", {})
        _check_keys(common, _SETTINGS)
        if varied := [key for key, value in common.items() if _values(key, value) != [value]]:
            raise ValueError(f"{varied[0]} has a list of values, which belongs in [grid]")
    grid = []
    for axes in _listed(table["grid"]):
        with _within("[grid]"):
            _check_keys(axes, _SETTINGS)
            choices = [_values(key, value) for key, value in axes.items()]
        for values in product(*choices):
            chosen = dict(zip(axes, values, strict=True))
            with _within("[grid] or [train]"):
                grid.append((_settings(common | chosen), tuple(axes)))
    with _within("[attack]"):
        attacks = [one for part in _listed(table.get("attack") or {}) for one in _attacks(part)]
        folders = [attack.folder.lower() for attack in attacks]
        if twice := [folder for folder in folders if folders.count(folder) > 1]:
            raise ValueError(f"two attacks are called {twice[0]}: give each a name")
    loss = _share(table.get("max_accuracy_loss", DEFAULT_LOSS))
    return Recipe(inputs, pretrain, grid, attacks, loss)


def _settings(given: dict[str, Any]) -> Settings:
    _check_keys(given, _SETTINGS)
    for key in ("eps", "step_size"):
        if isinstance(given.get(key), str):
            with _within(key):
                given[key] = parse_radius(given[key])
    _check({"milestones": given.get("milestones", [])}, {"milestones": list})
    if given.get("defense") == "adversarial" and "sharedness" in given:
        Settings(sharedness=given.pop("sharedness"))  # Unused here, but checked.
    return Settings(**given)


def _values(key: str, value: Any) -> list[Any]:
    """The values that a key runs through. One value of `milestones` is itself a list."""
    if key == "milestones" and not (isinstance(value, list) and list in map(type, value)):
        return [value]
    if value == []:
        raise ValueError(f"{key} has no values")
    return _listed(value)


def _attacks(table: Any) -> Iterator[Attack]:
    _check(table, _ATTACK)
    for key, least in (("test_images", 1), ("seed", 0)):
        if table.get(key, least) < least:
            raise ValueError(f"{key} must be at least {least}, not {table[key]}")
    if not 0 < table.get("rate", 1) <= 1:
        raise ValueError(f"rate must be a fraction above 0 and at most 1, not {table['rate']}")
    plan = {k: table[k] for k in ("rate", "test_images", "seed", "analyses", "fast") if k in table}
    target = str(table["target"]) if "target" in table else None
    for method in _values("method", table.get("method", "portfolio")):
        _check_keys({str(method): None}, METHODS, "method")
        name = table.get("name", method)
        if not re.fullmatch(r"(?!round-)\w[\w-]*", name):
            raise ValueError(f"name {name!r} is for a folder: use letters, digits, - and _")
        with _within(f"options of {method}"):
            options = _options(METHODS[method], table.get("options", {}))
        built = METHODS[method](budget=table.get("budget"), **options)
        yield Attack(name, built, target, table.get("mask"), plan)


def _options(method: type[Method], given: Mapping[str, Any]) -> dict[str, Any]:
    """TOML has no null, so `false` stands for it, as in `cap = false`."""
    hints = get_type_hints(method)
    kinds = {field.name: hints[field.name] for field in fields(method) if field.name != "budget"}
    unset = {k: None for k, v in given.items() if v is False and NoneType in get_args(kinds.get(k))}
    options = {**given, **unset}
    _check_keys(options, kinds, "option")
    _check(options, kinds)
    for key, value in options.items():
        if value is not None and not value >= (
            1 if int in (kinds[key], *get_args(kinds[key])) else 0
        ):
            raise ValueError(f"{key} is too small: {value}")
    return options


def _share(value: float | str) -> float:
    written = re.fullmatch(r"\s*(\d*\.?\d+)\s*(%?)\s*", str(value))
    if written and (share := float(written[1]) / (100 if written[2] else 1)) < 1:
        return share
    raise ValueError(f'max_accuracy_loss must be below 1, such as 0.035 or "3.5%", not {value!r}')


def _check(table: Any, kinds: Mapping[str, Any]) -> None:
    _check_keys(table, kinds)
    for key, value in table.items():
        allowed = get_args(kinds[key]) or (kinds[key],)
        if type(value) not in allowed and not (type(value) is int and float in allowed):
            wanted = " or ".join(_KINDS[kind] for kind in allowed if kind in _KINDS)
            raise ValueError(f"{key} must be {wanted}, not {value!r}")


def _check_keys(table: Any, known: Collection[str], what: str = "key") -> None:
    if not isinstance(table, Mapping):
        raise ValueError(f"expected a table, not {table!r}")
    homes = {"[train] or [grid]": _SETTINGS, "[attack]": _ATTACK, "the top, above any table": _TOP}
    for key in table:
        if key in known:
            continue
        if what == "key" and (home := [name for name, keys in homes.items() if key in keys]):
            raise ValueError(f"{key} does not belong here: put it in {home[0]}")
        nearest = difflib.get_close_matches(key.lower(), known, 1, 0)
        hint = f"the nearest is {nearest[0]!r}" if nearest else "there are none"
        raise ValueError(f"unknown {what} {key!r}; {hint}")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
