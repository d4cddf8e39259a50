"""Which images a model has learnt from, so that it is never scored on them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sat_ext.records.tensors import TensorFormat, checksum
from sat_ext.records.versions import Json

_FORMAT = TensorFormat("provenance", library="numpy", one_entry=True)
_SUFFIX = ".trained_on.safetensors"
Digests = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Provenance:
    """A model carries this as its attribute `provenance`. It is stored beside the weights and not
    in them, since a model that is published should not tell which images were used."""

    learnt: Digests | None = field(default=None, repr=False)
    """The content digests of its training images, and of those of the models that it came from."""
    held_out: Digests | None = field(default=None, repr=False)
    """Those of the test images of its last training."""
    options: Json = field(default_factory=dict)
    """How that training read its data."""
    complete: bool = False
    """False if it also learnt from images that nobody recorded."""
    parameters: int | None = field(default=None, repr=False)
    """The checksum of the parameters that it holds for. None while a recorded training runs."""

    def of(self, parameters: Iterable[Any]) -> "Provenance":
        """For these parameters. If they have changed, they have learnt from unrecorded images."""
        now = checksum(parameter.detach() for parameter in parameters)
        return replace(
            self, complete=self.complete and self.parameters in (None, now), parameters=now
        )

    def then(self, learnt: Digests, held_out: Digests, options: Json) -> "Provenance":
        """After a further training."""
        if self.learnt is not None:
            learnt = np.unique(np.concatenate([self.learnt, learnt]), axis=0)
        return Provenance(learnt, held_out, options, self.complete)

    def save_beside(self, weights: Path, mark: int | None) -> None:
        """`mark` is the checksum in the file of the weights, which ties this record to them."""
        if self.learnt is None:
            _beside(weights).unlink(missing_ok=True)  # It would describe the earlier weights.
        else:
            tensors = {"learnt": self.learnt, "held_out": self.held_out}
            facts = {"options": self.options, "complete": self.complete, "weights": mark}
            _FORMAT.write(_beside(weights), tensors, facts)

    @classmethod
    def load_beside(cls, weights: Path, mark: int | None) -> "Provenance":
        """The record in their folder that is of these very weights, even if they were renamed."""
        paths = sorted(weights.parent.glob(f"*{_SUFFIX}"), key=_beside(weights).__ne__)
        for tensors, facts in map(_FORMAT.read, paths if mark is not None else ()):
            if facts.pop("weights", None) == mark:
                return cls(**tensors, **facts)
        return cls()

    def __deepcopy__(self, memo: Any) -> "Provenance":
        return self

    def __reduce__(self) -> Any:
        """A pickled model, too, gives nothing away: it holds None in place of this."""
        return type(None), ()


def _beside(weights: Path) -> Path:
    return weights.with_suffix(_SUFFIX)
