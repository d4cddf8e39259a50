"""What a universal attack is, as far as `universal_attack` and the robustness search care."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from sat_ext.attacks.problem import Problem
from sat_ext.registry import METHODS
from sat_ext.threats import Ball

MOST_GRADIENTS = 10**8
_USUAL_GRADIENTS = 10_000


@dataclass(frozen=True)
class Hints:
    """What a search over radii can tell an attack."""

    start: Tensor | None = None
    """What `minimise` found, scaled to this radius. A short run from it will do."""
    state: Any = None
    """Whatever else `minimise` returned."""
    goal: float | None = None
    """The success rate that is enough."""


@dataclass(frozen=True)
class Method(ABC):
    """A universal attack with its settings. Its class attributes say what it can do and needs."""

    name: ClassVar[str]
    scale_free: ClassVar[bool] = False
    """Whether it is indifferent to the scale of the logits."""
    finds_radius: ClassVar[bool] = False
    """Whether it has a `minimise`. If not, a search halves the range of radii ten times."""
    many_radii: ClassVar[bool] = False
    """Whether it takes a ball of several radii, and fits a perturbation for each."""
    needs_classifier: ClassVar[bool] = False
    """Whether it works only without a target, and on one class an image."""
    counts: ClassVar[dict[str, int]] = {}
    """The settings that are whole numbers, and the least that each may be."""

    budget: int | None = None
    """The input gradients of one run, counting one for each image; None for the method's own."""

    def __post_init__(self) -> None:
        if isinstance(self.budget, float) and self.budget.is_integer():  # Such as 1e5.
            object.__setattr__(self, "budget", int(self.budget))
        for name, least in {"budget": 1, **self.counts}.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= least):
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")
        if self.budget is not None and self.budget > MOST_GRADIENTS:
            raise ValueError(f"budget must be at most {MOST_GRADIENTS:,}, not {self.budget:,}")

    def check(self, problem: Problem) -> None:
        """Refuse a problem that this method cannot take."""
        suits = problem.classes and not problem.task.dense and problem.target is None
        if self.needs_classifier and not suits:
            raise ValueError(f"{self.name} attacks classification only, and takes no target")

    def work(self, problem: Problem) -> float:
        """About how many gradients one `fit` takes. It serves only to estimate the time."""
        return self.budget or _USUAL_GRADIENTS

    @abstractmethod
    def fit(self, problem: Problem, ball: Ball, hints: Hints) -> Tensor:
        """A perturbation [1, C, ...] within `ball`.

        A method that stops before it has done its usual work sets `problem.cut_short`.
        """

    def minimise(self, problem: Problem, goal: float) -> tuple[Tensor, float, Any]:
        """A perturbation of radius 1, the radius at which it should meet `goal`, and any state."""
        raise NotImplementedError


def as_method(method: str | Method, budget: int | None = None) -> Method:
    """From the arguments of a public function."""
    chosen = method if isinstance(method, Method) else METHODS.find(method)()
    return chosen if budget is None else replace(chosen, budget=budget)
