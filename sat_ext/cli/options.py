"""The options that several commands take, and how their text is read."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from sat_ext.training.settings import parse_radius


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


def option(panel: str | None, help: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel=panel, **more)


_INPUTS = "Data and model"
Data = Annotated[
    str,
    option(
        None,
        "A folder, an .npz archive, cifar10, fashion-mnist, fashion-sample, imagenet200:DIR, "
        "cityscapes:DIR or camvid:DIR.",
        "D",
    ),
]
Model = Annotated[
    str,
    option(
        None,
        "resnet20, wrn50-2, fcn8s, small-cnn or small-fcn (each also as NAME:WIDTH), "
        "torchvision/NAME, timm/NAME, package.module:factory or a trained run's folder.",
        "M",
    ),
]
Out = Annotated[Path, option(None, "The folder to write to.", "DIR")]
Weights = Annotated[Path | None, option(_INPUTS, "A checkpoint or a run's folder to load.", "W")]
# Typer would read a tuple's annotation as several words, so these are `Any`.
Size = Annotated[
    Any, option(_INPUTS, "Resize images; by default to the model's size.", "HxW", parser=image_size)
]
Mean = Annotated[
    Any, option(_INPUTS, "The mean that the network expects.", "R,G,B", parser=several(float))
]
Std = Annotated[Any, option(_INPUTS, "Likewise its deviation.", "R,G,B", parser=several(float))]
Void = Annotated[int | None, option(_INPUTS, "The mask value of unlabelled pixels, besides 255.")]
HeldOut = Annotated[float, option(_INPUTS, "The share to test on, if there is no test split.")]
SplitSeed = Annotated[int, option(_INPUTS, "Chooses that share: as it was in training.")]
Validation = Annotated[bool, option(_INPUTS, "Test on a validation split, not on the test split.")]
Device = Annotated[str | None, option(None, "cpu, cuda, cuda:1...; by default a GPU if any.")]
Seed = Annotated[int, option(None, "Of everything random.", min=0)]
