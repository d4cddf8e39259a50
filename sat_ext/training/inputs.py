"""Loading a model and data, by name, so that they fit each other for training."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from sat_ext.data import Splits
from sat_ext.data.notices import collecting_notices
from sat_ext.evaluation.unseen import load_unseen
from sat_ext.models import Description, Model, describe_model, load_model, provenance_of
from sat_ext.models.catalog import is_factory
from sat_ext.training.checkpoint import data_begun_with, fingerprint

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
    resuming: PathLike | None = None,
    **data_options: Any,
) -> tuple[Model, Description, Splits]:
    """The data at the model's image size and channels, and the model with the data's classes.

    Fresh weights are drawn from `seed`, so that a restarted run finds the same ones. Stored weights
    bring the data options of their training, unless `inherit` is false. `resuming` is the folder
    of a run or a sweep that may have begun. The rest are arguments of `load_data` and `load_model`.
    """
    known, provenance = describe_model(model, weights), provenance_of(model, weights)
    options = known.input_options(size) | data_options
    splits = load_unseen(data, provenance, **options)
    begun_with = data_begun_with(resuming) if resuming else []
    if begun_with and fingerprint(splits.train) not in begun_with:
        # Release 0.1.0 knew no preprocessing and kept re-saved copies of test images. A run must
        # end on the images that it began with, so `train` leaves those out of the test split.
        plain = replace(known, preprocess=None).input_options(size) | data_options
        earlier = load_unseen(data, provenance, **plain | {"keep_copies": True})
        splits = earlier if fingerprint(earlier.train) in begun_with else splits
    if not splits.labelled:
        raise ValueError(f"{data} has no labels to train on")
    channels, height, width = splits.shape
    # On the CPU, whatever the default device, so that fresh weights depend on the seed alone.
    with torch.random.fork_rng([]), torch.device("cpu"), collecting_notices() as notices:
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
            preprocess=splits.options.preprocess,
        )
    if not description.trained and (weights or known.trained or is_factory(known.spec)):
        notices.append("the model's head was for other classes, so a fresh one takes its place")
    network.to(torch.get_default_device())
    return network, description, replace(splits, notices=(*splits.notices, *notices))
