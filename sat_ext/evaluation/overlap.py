"""Refusing test data that is fitting data."""

from itertools import islice

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from sat_ext.attacks import Problem
from sat_ext.data.digests import digests
from sat_ext.data.sources import Data, Source

_STREAMED_BATCHES = 16
_WHOLE_SAMPLERS = ("SequentialSampler", "RandomSampler")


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
