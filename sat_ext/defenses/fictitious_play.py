"""Fictitious play against a universal attacker (Perolat et al. 2018)."""

import math
from typing import Any, ClassVar

from torch import nn

from sat_ext.attacks.heap import require_counts
from sat_ext.defenses.fixed_pool import FixedPoolLoss


class FictitiousPlayLoss(FixedPoolLoss):
    """As `FixedPoolLoss`, but each round adds to the pool, which has room for `epochs` of them."""

    command_defaults: ClassVar = {"eps": 10 / 255}

    def __init__(
        self,
        model: nn.Module,
        eps: float | None = None,
        sigma: float = 0.25,
        *,
        data: Any,
        pool_size: int = 1,
        pool_images: int | None = None,
        pool_epochs: int = 1,
        pool_passes: int = 5,
        epochs: int = 45,
        **options: Any,
    ) -> None:
        options |= {"pool_size": pool_size, "pool_images": pool_images, "pool_passes": pool_passes}
        super().__init__(model, eps, sigma, data=data, pool_epochs=pool_epochs, **options)
        require_counts(epochs=epochs)
        self.capacity = pool_size * math.ceil(epochs / pool_epochs)
