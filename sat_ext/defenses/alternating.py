"""Universal adversarial training in its alternating form (Shafahi et al. 2020)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sat_ext.attacks.pgd import Pgd, PgdSettings, Steps
from sat_ext.defenses.criterion import Criterion
from sat_ext.threats import Ball


class AlternatingUniversalLoss(Criterion):
    """One lasting perturbation, which a pass of its own moves by `eps` before the model learns."""

    command_defaults: ClassVar = {"eps": 8 / 255}

    def __init__(
        self, model: nn.Module, eps: float | None = None, sigma: float = 1.0, **options: Any
    ) -> None:
        super().__init__(model, eps, sigma, **options)
        self.delta = nn.Buffer(torch.empty(0))
        self._pgd = Pgd(model, self.task, self.fast)

    def perturb(self, x: Tensor, y: Any, ball: Ball) -> Tensor:
        delta = self.recall("delta", 1, x, ball)
        reduce = self.ranks.sum if self.ranks.world > 1 else None
        settings = PgdSettings(self.task.objective(), len(x), reduce=reduce)
        moved, _ = self._pgd(settings, ball, Steps(ball.radius[None]), delta, x, (y,))
        self.on_backward(lambda: delta.copy_(moved))
        return ball.apply(x, moved, len(x))
