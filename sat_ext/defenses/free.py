"""Universal adversarial training in its free form (Shafahi et al. 2020)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sat_ext import ops
from sat_ext.defenses.criterion import Criterion
from sat_ext.threats import Ball


class FreeUniversalLoss(Criterion):
    """One lasting perturbation, which the training pass's own backward moves by `eps`."""

    command_defaults: ClassVar = {"eps": 8 / 255}

    def __init__(
        self, model: nn.Module, eps: float | None = None, sigma: float = 1.0, **options: Any
    ) -> None:
        super().__init__(model, eps, sigma, **options)
        self.delta = nn.Buffer(torch.empty(0))
        self._missed = False

    def perturb(self, x: Tensor, y: Any, ball: Ball) -> Tensor:
        if self._missed:
            raise ValueError(
                "the last backward pass did not reach the images, so the perturbation cannot move: "
                "call loss.backward() without inputs=, on a model that does not detach its input"
            )
        delta = self.recall("delta", 1, x, ball)
        ball.project_(inside := delta.clone())  # It may be of another size or radius.

        def step(grad: Tensor) -> None:
            # A step has a fixed length, so a GradScaler's factor does not matter.
            total = self.ranks.sum(ops.heap_sum(grad, len(grad), skip_nonfinite=True))
            ball.step_(delta, total, ball.radius)
            self._missed = False

        images = ball.apply(x, inside, len(x)).requires_grad_()
        images.register_hook(step)
        self.on_backward(lambda: setattr(self, "_missed", True))
        return images.clone()  # Some models change their input in place.
