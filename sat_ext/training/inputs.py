"""Loading a model and data, by name, so that they fit each other for training."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from sat_ext.data import Splits
from sat_ext.evaluation.unseen import load_unseen
from sat_ext.models import Description, Model, describe_model, load_model, provenance_of

PathLike = str | os.PathLike[str]


def load_for_training(
    data: PathLike,
    model: PathLike,
    weights: PathLike | None = None,
    *,
    seed: int = 0,
    size: int | tuple[int, int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    output: int | str | None = None,
    **data_options: Any,
) -> tuple[Model, Description, Splits]:
    """The data at the model's image size and channels, and the model with the data's classes.

    Fresh weights are drawn from `seed`, so that a restarted run finds the same ones. Stored weights
    bring the data options of their training, unless `inherit` is false. The other arguments are
    those of `load_data` and `load_model`.
    """
    known = describe_model(model, weights)
    data_options.setdefault("channels", known.channels)
    splits = load_unseen(
        data, provenance_of(model, weights), size=size or known.size, **data_options
    )
    if not splits.labelled:
        raise ValueError(f"{data} has no labels to train on")
    channels, height, width = splits.shape
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network, description = load_model(
            model,
            weights,
            classes=splits.class_names,
            channels=channels,
            size=(height, width),
            mean=mean,
            std=std,
            output=output,
        )
    return network, description, splits
