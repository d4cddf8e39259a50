"""`examples.safetensors`: the pictures of a report, so that it needs neither model nor data."""

import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sat_ext.records.tensors import TensorFormat

EXAMPLES_FILE = "examples.safetensors"
_FORMAT = TensorFormat("examples", library="numpy")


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
        _FORMAT.write(path, {name: a for name, a in vars(self).items() if a is not None}, {})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Examples":
        return cls(**_FORMAT.read(path)[0])
