"""From a recipe's tables to the runs and attacks that they mean."""

import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_type_hints

from pydantic import Field, create_model

from sat_ext.attacks.method import Method
from sat_ext.records.options import Options, check_keys
from sat_ext.records.recipe import AttackTable, RecipeTable, find_recipe
from sat_ext.records.record import within
from sat_ext.records.versions import upgraded
from sat_ext.registry import METHODS
from sat_ext.training.settings import RADII, Settings, parse_radius

_ANY_FOLDER = ":DIR"
MOST_COMBINATIONS = 10_000
_SETTINGS = [field.name for field in fields(Settings)]
_HOMES = {
    "[train] or [grid]": _SETTINGS,
    "[attack]": AttackTable.model_fields,
    "the top, above any table": RecipeTable.model_fields,
}


@dataclass(frozen=True)
class Attack:
    """One measurement of every model."""

    name: str
    method: Method
    norm: str
    table: AttackTable

    @property
    def folder(self) -> str:
        norm = f"-{self.norm}" * (self.norm != "linf")
        return self.name + norm + "-targeted" * (self.table.target is not None)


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
    with within(recipe):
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
    table = upgraded(dict(table), table.get("format_version", 1), ())
    check_keys(table, RecipeTable.model_fields, _HOMES)
    top = RecipeTable.parse(table)
    with within("[pretrain]"):
        pretrain = None if top.pretrain is None else _settings({"defense": "none"} | top.pretrain)
    with within("[train]"):
        check_keys(top.train, _SETTINGS, _HOMES)
        if varied := [key for key, value in top.train.items() if _values(key, value) != [value]]:
            raise ValueError(f"{varied[0]} has a list of values, which belongs in [grid]")
    grid: list[tuple[Settings, tuple[str, ...]]] = []
    for axes in top.grid:
        with within("[grid]"):
            check_keys(axes, _SETTINGS, _HOMES)
            choices = [_values(key, value) for key, value in axes.items()]
            if (count := len(grid) + math.prod(map(len, choices))) > MOST_COMBINATIONS:
                raise ValueError(
                    f"{count:,} combinations are over the limit of {MOST_COMBINATIONS:,}"
                )
        with within("[grid] or [train]"):
            for values in product(*choices):
                chosen = {"norm": top.norm} | top.train | dict(zip(axes, values, strict=True))
                grid.append((_settings(chosen), tuple(axes)))
    with within("[attack]"):
        norms = tuple(dict.fromkeys(settings.norm for settings, _ in grid))
        attacks = [attack for part in top.attack for attack in _attacks(part, norms)]
        folders = [attack.folder.lower() for attack in attacks]
        if twice := [folder for folder in folders if folders.count(folder) > 1]:
            raise ValueError(f"two attacks are called {twice[0]}: give each a name")
    return Recipe(top.keywords(), pretrain, grid, attacks, top.max_accuracy_loss)


def _settings(given: dict[str, Any]) -> Settings:
    check_keys(given, _SETTINGS, _HOMES)
    given |= {key: parse_radius(given[key]) for key in RADII if isinstance(given.get(key), str)}
    if given.get("defense") == "adversarial" and "sharedness" in given:
        Settings(sharedness=given.pop("sharedness"))  # Unused here, but checked.
    return Settings(**given)


def _values(key: str, value: Any) -> list[Any]:
    """The values that a key runs through. One value of `milestones` is itself a list."""
    if not isinstance(value, list) or (key == "milestones" and list not in map(type, value)):
        return [value]
    if not value:
        raise ValueError(f"{key} has no values")
    return value


def _attacks(part: Any, trained_norms: tuple[str, ...]) -> Iterator[Attack]:
    check_keys(part, AttackTable.model_fields, _HOMES)
    table = AttackTable.parse(part)
    for name, norm in product(table.method, table.norm or trained_norms):
        with within(f"options of {name}"):
            method = METHODS[name](budget=table.budget, **_options(METHODS[name], table.options))
        yield Attack(table.name or name, method, norm, table)


def _options(method: type[Method], given: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null, so `false` stands for it, as in `cap = false`."""
    hints = get_type_hints(method)
    kinds: Any = {f.name: (hints[f.name], Field(None, ge=0)) for f in fields(method)[1:]}
    unset = {k: None for k, v in given.items() if v is False and NoneType in get_args(hints.get(k))}
    create_model(method.name, __base__=Options, **kinds).parse(given | unset)
    return given | unset
