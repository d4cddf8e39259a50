"""A change of bounded Euclidean length, which the attacker may spend on any pixels."""

import torch
from torch import Tensor

from sat_ext import ops
from sat_ext.threats.ball import Ball
from sat_ext.threats.threat import Threat
from sat_ext.units import Unit


class L2Ball(Ball):
    @staticmethod
    def norm(change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change.flatten(1), dim=1)

    def step_(self, delta: Tensor, grad: Tensor, size: Tensor) -> None:
        ops.l2_step_(delta, grad, size, self.radius, scale=self.scale)

    def project_(self, delta: Tensor) -> None:
        ops.l2_clip_(delta, self.radius, scale=self.scale)

    def heap_step_(
        self, delta: Tensor, x_adv: Tensor, x: Tensor, grad: Tensor, sharedness: int, size: Tensor
    ) -> None:
        bounds = self.space.tensor_bounds(x)
        ops.l2_heap_step_(
            delta, x_adv, x, grad, sharedness, size, self.radius, scale=self.scale, bounds=bounds
        )


class L2(Threat):
    """`L2(5.0)` allows any change whose Euclidean norm, over all pixels and channels, is 5."""

    unit = Unit("l2", "in l2 norm")
    ball_type = L2Ball
