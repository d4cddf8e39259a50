"""What a universal attack is, as far as `universal_attack` and the robustness search care."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from sat_ext.attacks.problem import Problem


@dataclass(frozen=True)
class Hints:
    """What a search over radii can tell an attack. The published methods use none of it."""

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

    budget: int | None = None
    """Input gradients for one radius, counting one for each image; None for the method's own."""

    def __post_init__(self) -> None:
        if self.budget is not None and not self.budget >= 1:
            raise ValueError(f"budget must be at least 1, not {self.budget}")

    @abstractmethod
    def fit(self, problem: Problem, eps: Tensor, hints: Hints) -> Tensor:
        """A perturbation [1, C, ...] within `eps`, which comes from `problem.radii`."""
