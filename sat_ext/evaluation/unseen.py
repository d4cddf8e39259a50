"""Keeping the images that a model has learnt from out of its test split."""

import warnings
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from sat_ext.data import DataNotice, DataOptions, Split, Splits, TensorSplit, among, load_data
from sat_ext.data.splits import decode_all
from sat_ext.records.provenance import Provenance
from sat_ext.records.record import within
from sat_ext.records.results import unusual

_OF_DATA = [option.name for option in fields(DataOptions) if option.metadata["of_data"]]


def reading_of(data: Splits) -> dict[str, Any]:
    """The options that say how this data is to be read, whichever model it is for."""
    return {name: value for name, value in data.options.given().items() if name in _OF_DATA}


def load_unseen(
    spec: Any, provenance: Provenance | None, inherit: bool = True, **options: Any
) -> Splits:
    """Load data as a model's training did, unless `options` differ, with an unseen test split."""
    given = {name: value for name, value in options.items() if value is not None}
    recorded = provenance.options if provenance and inherit else {}
    taken = ", ".join(f"{k} {v}" for k, v in unusual(recorded).items() if k not in given)
    notice = f"took {taken} from the model's training, which --no-inherit turns off"
    with within(notice) if taken else nullcontext():
        data = load_data(spec, **recorded | given)
    data = _noting(data, notice) if taken else data
    return unseen(data, provenance)


def unseen(data: Splits, provenance: Provenance | None) -> Splits:
    """`data` with no test image that the model has learnt from.

    If there were some, the data has been divided anew, perhaps by renaming its files. The images
    that the training had held out then return to the test split, and so does their score.
    """
    if provenance is None:
        return data
    if not provenance.complete:
        doubt = "no record has all the images that these weights have learnt from"
        data = _noting(data, f"{doubt}, so the test split cannot be checked against them")
    if provenance.learnt is None or provenance.held_out is None:
        return data
    learnt, held_out = torch.from_numpy(provenance.learnt), torch.from_numpy(provenance.held_out)
    if not (seen := among(data.test, learnt)).any():
        return data
    back = among(data.train, held_out) & ~among(data.train, learnt)
    if seen.all() and not back.any():
        raise ValueError(
            f"the model has learnt from every test image of {data.name}: score it on other images"
            + ", or train it with a validation split too" * data.validation
        )
    text = f"left out {int(seen.sum()):,} test images that the model has learnt from"
    text += f", and took back {int(back.sum()):,} that its training held out" * bool(back.any())
    both = _Joined([data.train, data.test], torch.arange(len(data.train) + len(data.test)))
    tested = torch.cat([back, ~seen])
    train, test = (both.subset(chosen.nonzero()[:, 0]) for chosen in (~tested, tested))
    return _noting(replace(data, train=train, test=test), text)


def _noting(data: Splits, notice: str) -> Splits:
    if notice in data.notices:
        return data
    warnings.warn(notice, DataNotice, stacklevel=3)
    return replace(data, notices=(*data.notices, notice))


class _Joined(Split):
    """Some of the examples of two splits, which are numbered through."""

    def __init__(self, parts: list[Split], rows: Tensor) -> None:
        self._parts, self._rows, self.shape = parts, rows, parts[0].shape

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        (first, second), row = self._parts, int(self._rows[index])
        return first.read(row) if row < len(first) else second.read(row - len(first))

    def content_digests(self) -> Tensor:
        return torch.cat([part.content_digests() for part in self._parts])[self._rows]

    def subset(self, indices: Tensor) -> Any:
        """In memory if both parts are, since a loader is faster so."""
        chosen = _Joined(self._parts, self._rows[indices])
        if not all(isinstance(part, TensorSplit) for part in self._parts):
            return chosen
        held = decode_all(chosen)
        return TensorSplit(held.images, held.labels, chosen.content_digests())
