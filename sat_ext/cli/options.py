"""Turning groups of options, each declared once with its description, into a command's own."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from sat_ext.records.options import AttackOptions, Inputs
from sat_ext.training.settings import DEFENSE_SETTINGS, Settings, annotations, parse_radius


def radius(text: str) -> float:
    try:
        return parse_radius(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def image_size(text: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) > 0 for side in sides):
        raise typer.BadParameter(f"{text} is not one side or HEIGHTxWIDTH, such as 224 or 360x480")
    return int(sides[0]), int(sides[-1])


def several(kind: type) -> Callable[[str], tuple[Any, ...]]:
    def parse(text: str) -> tuple[Any, ...]:
        try:
            return tuple(kind(part) for part in text.split(","))
        except ValueError:
            raise typer.BadParameter(f"{text} is not {kind.__name__}s between commas") from None

    return parse


def option(
    help: str | None, metavar: str | None = None, panel: str | None = None, **more: Any
) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel=panel, **more)


Out = Annotated[Path, option("Write to this folder.", "DIR")]
Device = Annotated[str | None, option("Run on cpu, cuda or cuda:1; by default on a GPU if any.")]
Budget = Annotated[int | None, option(AttackOptions.model_fields["budget"].description, min=1)]

_PANELS = {Inputs: "Data and model", AttackOptions: "Attack", Settings: "Learning"}
# How the text of an option is shown in the help, and read if its type does not say.
_READINGS: dict[str, tuple[str, Callable[[str], Any] | None]] = {
    **dict.fromkeys(("defense", "method"), ("NAME", None)),
    **dict.fromkeys(("eps", "step_size"), ("R", radius)),
    **dict.fromkeys(("mean", "std"), ("R,G,B", several(float))),
    "size": ("HxW", image_size),
    "pixel_range": ("LOW,HIGH", several(float)),
    "classes": ("N|A,B,C", lambda text: int(text) if text.isdecimal() else tuple(text.split(","))),
    "output": ("KEY", lambda text: int(text) if text.removeprefix("-").isdecimal() else text),
    "milestones": ("N,N", several(int)),
}


def grouped(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give `command` an option for each field of those parameters that are groups of options."""
    own = signature(command).parameters.values()
    groups = {p.name: list(_options(p.annotation)) for p in own if p.annotation in _PANELS}

    @wraps(command)
    def call(**given: Any) -> Any:
        for name, members in groups.items():
            values = {p.name: v for p in members if (v := given.pop(p.name)) is not None}
            kind = command.__annotations__[name]
            given[name] = kind(**values) if kind is Settings else kind.parse(values)
        return command(**given)

    flat = [p.replace(kind=p.KEYWORD_ONLY) for one in own for p in groups.get(one.name, [one])]
    call.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    return call


def _options(group: Any) -> list[Parameter]:
    if group is Settings:
        described = {f.name: (f.default, f.metadata["description"]) for f in fields(group)}
        kinds = annotations()
    else:
        described = {k: (f.get_default(), f.description) for k, f in group.model_fields.items()}
        kinds = {name: field.annotation for name, field in group.model_fields.items()}
    options = []
    for name, (default, description) in described.items():
        metavar, parser = _READINGS.get(name, (None, None))
        defends = group is Settings and name in ("defense", *DEFENSE_SETTINGS)
        shown = option(
            description, metavar, "Defense" if defends else _PANELS[group], parser=parser
        )
        # Typer would read a tuple's annotation as several words.
        kind: Any = Annotated[Any if parser else kinds[name], shown]
        default = Parameter.empty if name in ("data", "model") else None if parser else default
        options.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind))
    return sorted(options, key=lambda option: option.default is not Parameter.empty)
