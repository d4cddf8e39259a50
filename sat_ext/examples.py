"""`examples.safetensors`: the pictures of a report, so that it needs neither model nor data."""

import os
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from sat_ext.files import write_file

EXAMPLES_FILE = "examples.safetensors"
_METADATA = {"format": "sat_ext.examples", "version": "1"}


@dataclass(frozen=True)
class Examples:
    """A few test images under one perturbation. Labels are [N] or [N, H, W]."""

    images: NDArray[np.uint8]
    """[N, C, H, W]"""
    perturbed: NDArray[np.uint8]
    clean_predictions: NDArray[np.int32]
    predictions: NDArray[np.int32]
    """On `perturbed`, exactly as stored."""
    delta: NDArray[np.float16]
    """[C, H, W]: the perturbation, in pixel units."""
    radii: NDArray[np.float64]
    """[R], rising: a few of the radii that were tried."""
    deltas: NDArray[np.float16]
    """[R, C, H, W]: the perturbation for each."""
    labels: NDArray[np.int32] | None = None
    target: NDArray[np.int32] | None = None
    """[1], or a scene [H, W]."""

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        present = {name: np.ascontiguousarray(a) for name, a in arrays.items() if a is not None}
        write_file(path, save(present, _METADATA))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Examples":
        try:
            with safe_open(os.fspath(path), "np") as file:
                if file.metadata() != _METADATA:
                    raise ValueError(f"{path} is marked {file.metadata()}, not {_METADATA}")
                return cls(**{name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or is no safetensors file: {error}") from error
