"""What a universal attack is, as far as `universal_attack` and the robustness search care."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from sat_ext.attacks.problem import Problem


@dataclass(frozen=True)
class Hints:
    """What a search over radii can tell an attack."""

    starts: Tensor | None = None
    """Earlier results, scaled to this radius."""
    goal: float | None = None
    """The success rate that is enough."""


@dataclass(frozen=True)
class Method(ABC):
    """A universal attack with its settings."""

    name: ClassVar[str]
    scale_free: ClassVar[bool] = False
    """Whether it is indifferent to the scale of the logits."""
    counts: ClassVar[dict[str, int]] = {}
    """The settings that are whole numbers, and the least that each may be."""

    budget: int | None = None
    """Input gradients for one radius, counting one for each image; None for the method's own."""

    def __post_init__(self) -> None:
        if isinstance(self.budget, float) and self.budget.is_integer():  # Such as 1e5.
            object.__setattr__(self, "budget", int(self.budget))
        for name, least in {"budget": 1, **self.counts}.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= least):
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")

    @abstractmethod
    def fit(self, problem: Problem, eps: Tensor, hints: Hints) -> Tensor:
        """A perturbation [1, C, ...] within `eps`, which comes from `problem.radii`."""
