"""The tables of a sweep's recipe, as docs/sweeps.md describes them, and the shipped recipes."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sat_ext.records.options import AttackOptions, Inputs, Method, Norm, Several
from sat_ext.records.results import DEFAULT_LOSS

RECIPES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("sweep/*/*.toml"))}


def find_recipe(recipe: str | os.PathLike[str]) -> Path:
    """A name wins over a file of that name; a `Path` is always a file."""
    if isinstance(recipe, str) and recipe in RECIPES:
        return RECIPES[recipe]
    if not (path := Path(recipe).expanduser()).is_file():
        raise FileNotFoundError(f"{recipe}: no such file, nor one of {', '.join(RECIPES)}")
    return path


def _share(value: Any) -> float:
    written = re.fullmatch(r"\s*(\d*\.?\d+)\s*(%?)\s*", str(value))
    if written and (share := float(written[1]) / (100 if written[2] else 1)) < 1:
        return share
    raise ValueError(f'max_accuracy_loss must be below 1, such as 0.035 or "3.5%", not {value!r}')


def _folder_name(name: Any) -> str:
    if not re.fullmatch(r"(?!round-)\w[\w-]*", str(name)):
        raise ValueError(f"name {name!r} is for a folder: use letters, digits, - and _")
    return name


class RecipeTable(Inputs):
    """The top level. Each table in it is validated by what it describes."""

    format_version: Literal[1] = 1
    max_accuracy_loss: Annotated[float, BeforeValidator(_share)] = DEFAULT_LOSS
    norm: Norm = "linf"
    pretrain: dict[str, Any] | None = None
    train: dict[str, Any] = Field({})
    grid: Several[Any] = Field(min_length=1)
    attack: Several[Any] = Field(({},), min_length=1)


class AttackTable(AttackOptions):
    method: Several[Method] = Field(("portfolio",), min_length=1)
    norm: Several[Norm] = ()
    name: Annotated[str | None, BeforeValidator(_folder_name)] = None
    target: Annotated[str | None, BeforeValidator(str)] = None
    rate: float | None = Field(None, gt=0, le=1)
    options: dict[str, Any] = Field({})
