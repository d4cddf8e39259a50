"""Bringing what an earlier release stored up to today's format."""

from collections.abc import Callable, Sequence
from typing import Any

Json = dict[str, Any]
Migrations = Sequence[Callable[[Json], Json]]
"""The first turns version 1 into 2, and so on, so today's version is one more than their number."""


def upgraded(stored: Json, version: Any, migrations: Migrations) -> Json:
    if version not in range(1, len(migrations) + 2):
        known = f"this sat_ext reads up to version {len(migrations) + 1}"
        raise ValueError(f"it has format version {version}, and {known}: upgrade sat_ext")
    for migrate in migrations[version - 1 :]:
        stored = migrate(stored)
    return stored
