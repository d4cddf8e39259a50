"""Weights on disk. Nothing in a file is ever run."""

import os
import pickle
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sat_ext.models.architecture import State, first_line
from sat_ext.models.model import Description
from sat_ext.records.provenance import Provenance
from sat_ext.records.tensors import TensorFormat

MODEL_FILE = "model.safetensors"

# Version 1 knew no preprocessing, so its models were trained on the plain crop of `load_data`.
_FORMAT = TensorFormat(
    "model", [lambda facts: {"model": {"preprocess": None} | facts["model"]}], one_entry=True
)
_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module.", "model.")


def save_model(folder: str | os.PathLike[str], model: nn.Module, description: Description) -> Path:
    """Write `folder/model.safetensors` atomically, from a model as `load_model` returned it.

    The model may since have been compiled or wrapped in DDP. The file has the network's own keys;
    its normalisation goes into the description.
    """
    state, statistics = split_normalization(model.state_dict())
    if not statistics:
        raise TypeError("save_model needs a Model: a network behind its Normalize")
    path = Path(folder) / MODEL_FILE
    _FORMAT.write(path, state, {"model": replace(description, trained=True).to_json()})
    provenance = getattr(getattr(model, "module", model), "provenance", None) or Provenance()
    provenance.of(model.parameters()).save_beside(path, _mark(path))
    return path


def read_provenance(path: Path) -> Provenance:
    """What is recorded of the images that the weights in a file have learnt from."""
    return Provenance.load_beside(path, _mark(path))


def _mark(path: Path) -> int | None:
    facts = _FORMAT.read_facts(path) if path.suffix == ".safetensors" else None
    return facts.get("checksum") if facts else None


def weights_file(path: str | os.PathLike[str]) -> Path:
    """`path`, or the model file in it if it is a folder."""
    path = Path(path).expanduser()
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    return path


def read_description(path: Path) -> Description | None:
    """The description that `save_model` left in a file; None for weights from elsewhere."""
    if path.suffix != ".safetensors":
        return None
    try:
        facts = _FORMAT.read_facts(path)
        if facts is not None and "model" not in facts:
            raise ValueError(f"it is another file of a run, whose weights are in {MODEL_FILE}")
        return None if facts is None else Description.from_json(facts["model"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path}: not a readable model file: {error}") from error


def read_state(path: Path) -> State:
    """The state dict in a safetensors or `torch.save` file, out of its usual containers."""
    state: Any
    try:
        if read_description(path):
            state, _ = _FORMAT.read(path)
        elif path.suffix == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path}: refused, since it is not plain tensors and loading it could run code; "
            "save model.state_dict() instead"
        ) from error
    except Exception as error:  # A damaged file can raise nearly anything.
        raise ValueError(f"{path}: not a readable checkpoint: {first_line(error)}") from error
    while isinstance(state, Mapping):
        inner = [state[key] for key in _CONTAINERS if isinstance(state.get(key), Mapping)]
        if not inner:
            break
        state = inner[0]
    if not isinstance(state, Mapping) or not all(isinstance(v, Tensor) for v in state.values()):
        found = list(state)[:8] if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"{path}: found no state dict, only {found}")
    if spoilt := [key for key, value in state.items() if value.isnan().any()]:
        raise ValueError(f"{path}: {spoilt[0]} holds NaN")
    return state if isinstance(state, dict) else dict(state)  # A copy loses the modules' versions.


def split_normalization(state: State) -> tuple[State, dict[str, tuple[float, ...]]]:
    """A `Model`'s state as its network's, and its mean and std. Any other state is left whole."""
    inner = strip_wrappers(state, ("normalize.mean", "normalize.std"))
    outside = {key for key in inner if not key.startswith("network.")}
    if outside != {"normalize.mean", "normalize.std"}:
        return state, {}
    statistics = {k: tuple(inner.pop(f"normalize.{k}").flatten().tolist()) for k in ("mean", "std")}
    return {key.removeprefix("network."): value for key, value in inner.items()}, statistics


def strip_wrappers(state: State, expected: Collection[str]) -> State:
    """Drop what `torch.compile`, DDP and Lightning add to keys, until `expected` ones appear."""
    state = {
        ".".join(part for part in key.split(".") if part != "_orig_mod"): value
        for key, value in state.items()
    }
    while state and state.keys().isdisjoint(expected):
        prefix = next((p for p in _WRAPPERS if all(key.startswith(p) for key in state)), None)
        if prefix is None:
            break
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state
