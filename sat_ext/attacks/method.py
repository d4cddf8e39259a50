"""What a universal attack is, as far as `universal_attack` and the robustness search care."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from sat_ext.attacks.problem import Problem
from sat_ext.registry import METHODS
from sat_ext.threats import Ball


@dataclass(frozen=True)
class Hints:
    """What a search over radii can tell an attack."""

    starts: Tensor | None = None
    """Earlier results, scaled to this radius."""
    goal: float | None = None
    """The success rate that is enough."""


@dataclass(frozen=True)
class Method(ABC):
    """A universal attack with its settings. Its class attributes say what it can do and needs."""

    name: ClassVar[str]
    scale_free: ClassVar[bool] = False
    """Whether it is indifferent to the scale of the logits."""
    warm_starts: ClassVar[bool] = False
    """Whether it builds on `Hints.starts`, so that a search gains by trying a radius again."""
    many_radii: ClassVar[bool] = False
    """Whether it takes a ball of several radii, and fits a perturbation for each."""
    needs_classifier: ClassVar[bool] = False
    """Whether it works only without a target, and on one class an image."""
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

    def check(self, problem: Problem) -> None:
        """Refuse a problem that this method cannot take."""
        suits = problem.classes and not problem.task.dense and problem.target is None
        if self.needs_classifier and not suits:
            raise ValueError(f"{self.name} attacks classification only, and takes no target")

    @abstractmethod
    def fit(self, problem: Problem, ball: Ball, hints: Hints) -> Tensor:
        """A perturbation [1, C, ...] within `ball`."""


def as_method(method: str | Method, budget: int | None = None) -> Method:
    """From the arguments of a public function."""
    chosen = method if isinstance(method, Method) else METHODS.find(method)()
    return chosen if budget is None else replace(chosen, budget=budget)
