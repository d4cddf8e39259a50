"""Keeping test data apart from what a perturbation was fitted on, and from what a model learnt."""

import warnings
from itertools import islice

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from sat_ext.attacks import Problem
from sat_ext.data import DataNotice, Split, among
from sat_ext.data.content import hashes
from sat_ext.data.digests import digests
from sat_ext.data.sources import Data, Source
from sat_ext.records.provenance import Provenance
from sat_ext.runtime.model import unwrap

_STREAMED_BATCHES = 16
_WHOLE_SAMPLERS = ("SequentialSampler", "RandomSampler")


def not_learnt(model: nn.Module, data: Data) -> Data:
    """A split without the images that the model is on record as having learnt from.

    If it has learnt from them all, the caller wants its score on its training data, and gets that.
    """
    record = getattr(unwrap(model), "provenance", None)
    if not isinstance(data, Split) or not isinstance(record, Provenance) or record.learnt is None:
        return data
    # This spares the usual case, as after each epoch, the search among all the training images.
    if torch.isin(
        hashes(data.content_digests()), hashes(torch.as_tensor(record.held_out, device="cpu"))
    ).all():
        return data
    if not (seen := among(data, torch.from_numpy(record.learnt))).any():
        return data
    if seen.all():
        text = "the model has learnt from all these images, so this is no test score"
    else:
        text = f"left out {int(seen.sum()):,} images that the model has learnt from"
        data = data.subset((~seen).nonzero()[:, 0])
    warnings.warn(text, DataNotice, stacklevel=3)
    return data


def same_images(fit_data: Data, test_data: Data) -> bool:
    """Random transforms would hide from any digest that two loaders read the same images."""
    if not (isinstance(fit_data, DataLoader) and isinstance(test_data, DataLoader)):
        return fit_data is test_data
    whole = (type(data.sampler).__name__ in _WHOLE_SAMPLERS for data in (fit_data, test_data))
    return fit_data is test_data or (fit_data.dataset is test_data.dataset and all(whole))


def require_apart(problem: Problem, test: Source, same: bool) -> None:
    """Refuse test data that is largely fitting data, before any work is spent on it.

    Fewer repeats, as real data sets have, are left out of each score once they have been fitted on.
    """

    def known(source: Source, batches: int | None) -> Tensor:
        own = [digests(x, problem.space) for x, _ in islice(source.batches(), batches)]
        # An image may be fitted on one rank and scored on another.
        return problem.ranks.gather(torch.cat(own).cpu())

    problem.space.check_images(test.example)
    fit = problem.batches.source
    seen, tested = known(fit, None if fit.count else _STREAMED_BATCHES), known(test, None)
    repeated = len(tested) if same else int(torch.isin(tested, seen).sum())
    if repeated > (len(tested) if fit.count else min(len(tested), len(seen))) / 10:
        raise ValueError(
            f"{repeated} of {len(tested)} test images are also in the fitting data: a universal "
            "perturbation must be scored on images that it was not fitted to"
        )
