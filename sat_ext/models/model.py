"""A network behind its input normalisation, and the facts needed to rebuild and feed it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.records.preprocess import Preprocess, as_size
from sat_ext.records.provenance import Provenance


@dataclass(frozen=True)
class Description:
    """What is known about a model. None stands for unknown, or for free to choose."""

    spec: str
    classes: int | None = None
    class_names: tuple[str, ...] | None = None
    channels: int | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    size: tuple[int, int] | None = None
    """The (height, width) of the images that it was trained on."""
    trained: bool = False
    """False if the network or its head is freshly initialised, so that scores mean nothing."""
    output: int | str | None = None
    """The index or key of the logits, if the network returns several things."""
    preprocess: Preprocess | None = None
    """How images are brought to `size`; None leaves that to `load_data`."""
    config: str | None = field(default=None, repr=False)
    """The JSON from which a Hugging Face network is built."""
    reading: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The data options of its training, which `load_model` takes from its provenance."""

    def __post_init__(self) -> None:
        size = self.size and as_size(self.size)
        if self.preprocess and (fixed := self.preprocess.size):
            if size in (None, fixed):
                size = fixed  # This tuple also tells `load_data` the preprocessing.
            else:
                object.__setattr__(self, "preprocess", None)
        object.__setattr__(self, "size", size)

    def input_options(self, size: int | Sequence[int] | None = None) -> dict[str, Any]:
        """The arguments of `load_data` that give images as this model takes them.

        They include the options with which its training read the data, such as `void`.
        A `size` that is not the model's own takes the place of its resizing and cropping.
        """
        fitted = replace(self, size=as_size(size)) if size else self
        own = {"size": fitted.size, "channels": fitted.channels, "preprocess": fitted.preprocess}
        return self.reading | own

    @property
    def labels(self) -> tuple[str, ...] | int | None:
        """The `classes` argument of `load_data` that gives labels in this model's order."""
        return self.class_names or self.classes

    def to_json(self) -> dict[str, Any]:
        stored = {name: value for name, value in asdict(self).items() if name != "reading"}
        return stored | {"size": self.size and tuple(self.size)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Description":
        tuples: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        if tuples.get("preprocess"):
            tuples["preprocess"] = Preprocess(**tuples["preprocess"])
        return cls(**tuples)


class Normalize(nn.Module):
    """`(x - mean) / std`, with one value for each channel or one for all."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))
        if not (self.mean.isfinite().all() and (self.std > 0).all()):
            raise ValueError(f"mean must be finite and std positive, not {mean} and {std}")

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Model(nn.Module):
    """`network(normalize(x))`, for images in [0, 1]."""

    provenance: Provenance | None = None
    """The images that it has learnt from; None if its weights are fresh or published."""

    def __init__(
        self, normalize: Normalize, network: nn.Module, output: int | str | None = None
    ) -> None:
        super().__init__()
        self.normalize = normalize
        self.network = network
        self.output = output

    def forward(self, x: Tensor) -> Any:
        found = self.network(self.normalize(x))
        if self.output is None:
            return found
        if not isinstance(found, Tensor):  # Indexing one would choose an image.
            with suppress(LookupError, TypeError):
                return found[self.output]
        raise ValueError(f"the model's {type(found).__name__} has no {self.output!r} in it")
