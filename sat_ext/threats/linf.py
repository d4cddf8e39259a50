"""The paper's threat: every pixel may change by up to `eps`."""

import math
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from sat_ext import ops
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.threats.ball import Ball
from sat_ext.threats.threat import Threat
from sat_ext.units import GREY_LEVELS


class LinfBall(Ball):
    @staticmethod
    def norm(change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def step_(self, delta: Tensor, grad: Tensor, size: Tensor) -> None:
        ops.sign_step_(delta, grad, self.scaled(size), self.scaled(self.radius))

    def project_(self, delta: Tensor) -> None:
        ops.linf_clip_(delta, self.scaled(self.radius))

    def heap_step_(
        self, delta: Tensor, x_adv: Tensor, x: Tensor, grad: Tensor, sharedness: int, size: Tensor
    ) -> None:
        size, eps, bounds = self.scaled(size), self.scaled(self.radius), self.space.tensor_bounds(x)
        ops.heap_step_(delta, x_adv, x, grad, sharedness, size, eps, bounds=bounds)


class Linf(Threat):
    """`Linf(8 / 255)` lets every pixel change by up to 8 grey levels."""

    unit = GREY_LEVELS
    ball_type = LinfBall

    def check(
        self, space: PixelSpace, shape: Sequence[int] | None = None, name: str = "eps"
    ) -> None:
        space.check_radius(self.eps, name)

    def for_bytes(self, level: float) -> Self:
        return self.sized(math.ceil(self.eps / level - 1e-4) * level)

    def rounded(self, delta: Tensor, level: float) -> Tensor:
        most = int(self.eps / level + 1e-4)
        return (delta / level).round().clamp(-most, most)
