"""Shared adversarial training (Mummadi et al. 2019), and with heaps of one the ordinary kind."""

from typing import Any, ClassVar

from torch import Tensor, nn

from sat_ext.accelerator import Execution
from sat_ext.attacks.heap import HeapAdversary
from sat_ext.defenses.criterion import Criterion
from sat_ext.tasks import PAPER_CAP
from sat_ext.threats import Ball


class SharedAdversarialLoss(Criterion):
    """`criterion(x, y).backward()` in place of `cross_entropy(model(x), y).backward()`.

    Each heap of `sharedness` images gets a fresh perturbation from a `HeapAdversary`, which
    explains `steps`, `step_size`, `cap` and `random_start`. The rest are `Criterion`'s options.
    """

    command_defaults: ClassVar = {"eps": 14 / 255}

    def __init__(
        self,
        model: nn.Module,
        eps: float | None = None,
        sharedness: int = 64,
        sigma: float = 0.7,
        *,
        steps: int = 4,
        step_size: float | None = None,
        cap: float | None = PAPER_CAP,
        random_start: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(model, eps, sigma, **options)
        own = {name: getattr(self, name) for name in ("threat", "task", "across_ranks", "fast")}
        own |= vars(self.space) | {"step_size": step_size, "cap": cap, "random_start": random_start}
        self.adversary = HeapAdversary(model, None, sharedness, steps, **own)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "threat" and hasattr(self, "adversary"):
            self.adversary.threat = value

    @property
    def execution(self) -> Execution | None:
        """Which path the adversary last took, and why."""
        return self.adversary.execution

    def perturb(self, x: Tensor, y: Any, ball: Ball) -> Tensor:
        return self.adversary.perturb(x, y)


class AdversarialLoss(SharedAdversarialLoss):
    """Ordinary adversarial training (Madry et al. 2018): each image has its own perturbation."""

    command_defaults: ClassVar = {"eps": 4 / 255, "sharedness": 1}

    def __init__(
        self,
        model: nn.Module,
        eps: float | None = None,
        sigma: float = 0.7,
        *,
        steps: int = 4,
        step_size: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, eps, 1, sigma, steps=steps, step_size=step_size, **options)
