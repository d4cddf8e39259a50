"""The recipes that come with the package."""

import os
from pathlib import Path

RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}


def find_recipe(recipe: str | os.PathLike[str]) -> Path:
    """A name wins over a file of that name; a `Path` is always a file."""
    if isinstance(recipe, str) and recipe in RECIPES:
        return RECIPES[recipe]
    if not (path := Path(recipe).expanduser()).is_file():
        raise FileNotFoundError(f"{recipe}: no such file, nor one of {', '.join(RECIPES)}")
    return path
