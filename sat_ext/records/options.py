"""The options that the command line and recipes share, each declared and described once."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, create_model, model_validator

from sat_ext.records.data_options import DataOptions
from sat_ext.records.record import Record
from sat_ext.registry import METHODS, NORMS

T = TypeVar("T")
Several = Annotated[
    tuple[T, ...], BeforeValidator(lambda v: tuple(v) if isinstance(v, list | tuple) else (v,))
]
"""One value, or a list of them."""
_literal: Any = Literal
Method: Any = _literal[tuple(METHODS)]
Norm: Any = _literal[tuple(NORMS)]


class Options(Record):
    """People write these, so no text is taken for a number, and no unknown key is let through."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        check_keys(table, cls.model_fields, {})
        return table


def check_keys(table: Any, known: Collection[str], homes: Mapping[str, Collection[str]]) -> None:
    """`homes` has the keys of other tables, in which a stray one may belong."""
    if not isinstance(table, dict):
        raise ValueError(f"expected a table, not {table!r}")
    for key in table:
        if key not in known:
            if home := next((name for name, keys in homes.items() if key in keys), None):
                raise ValueError(f"{key} does not belong here: put it in {home}")
            nearest = difflib.get_close_matches(key.lower(), known, 1, 0)
            hint = f"the nearest is {nearest[0]!r}" if nearest else "there are none"
            raise ValueError(f"unknown key {key!r}; {hint}")


def described(description: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


_WRITTEN = {
    "size": Several[PositiveInt],
    "pixel_range": Several[float],
    "classes": int | Several[str],
}
_reading: Any = {
    option.name: (_WRITTEN.get(option.name, option.type) | None, described(option.metadata["help"]))  # type: ignore[operator]
    for option in fields(DataOptions)
    if option.name not in ("preprocess", "keep_copies", "memory")
}
_Reading: Any = create_model("Reading", __base__=Options, **_reading)


class Inputs(_Reading):
    """The data and the model."""

    data: str = Field(
        description="A folder, an .npz archive, a CSV table, cifar10, fashion-mnist, "
        "fashion-sample, imagenet200:DIR, cityscapes:DIR or camvid:DIR."
    )
    model: str = Field(
        description="resnet20, wrn50-2, fcn8s, small-cnn or small-fcn (each also as NAME:WIDTH), "
        "torchvision/NAME, timm/NAME, hf/NAME, package.module:factory, FILE.onnx, or the folder "
        "of a trained run or of save_pretrained."
    )
    weights: str | None = described("Load the weights of this checkpoint or run's folder.")
    mean: Several[float] | None = described("The network expects this mean to be subtracted.")
    std: Several[float] | None = described("It expects images divided by this deviation.")
    output: int | str | None = described("Of several outputs, this index or key has the logits.")
    inherit: bool | None = described("Read the data as the model's training did; on by default.")

    def keywords(self) -> dict[str, Any]:
        """Those that were given, as the loading functions take them."""
        given = self.model_dump(include=set(Inputs.model_fields), exclude_none=True)
        return given | {"size": self.size * 2} if self.size and len(self.size) == 1 else given


class AttackOptions(Options):
    """How a model is attacked."""

    method: Method = described(f"One of {', '.join(METHODS)}. The paper's is spgd.", "portfolio")
    norm: Norm = described("Radii are measured in this norm.", "linf")
    budget: int | None = described(
        "Cut each run of the attack to this many gradients.",
        ge=1,
    )
    target: str | None = described("Aim at a class's name or number, scene:N or a mask image.")
    mask: str | None = described("Change only the parts that are white in this image.")
    test_images: int | None = described("Score on this many images; 2,000, or 100 scenes.", ge=1)
    analyses: bool | None = described("Add the risk ladder and per-image PGD; on in evaluate.")
    fast: bool = described("Attack an accelerated model, and replay CUDA graphs.", True)
    seed: int = described("The seed of everything random.", 0, ge=0)
