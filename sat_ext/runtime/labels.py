"""Labels as people store them, made uniform and checked on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sat_ext.ops.arguments import VOID_LABEL


def as_labels(y: Tensor, x: Tensor) -> Tensor:
    """The labels of the batch `x`, as int64 [N] or [N, H, W] on its device."""
    if not isinstance(y, Tensor) or y.is_floating_point():
        kind = y.dtype if isinstance(y, Tensor) else type(y).__name__
        raise TypeError(f"labels must be a tensor of integer class indices, not {kind}")
    if y.ndim == 0 or len(y) != len(x):
        raise ValueError(f"got {len(x)} images, but labels of shape {list(y.shape)}")
    if y.ndim in (2, x.ndim) and y.shape[1] == 1:
        y = y.squeeze(1)
    return y.to(x.device, torch.int64)


@dataclass(frozen=True)
class LabelRange:
    """Read before a model runs, so that comparing it with the model's classes costs no wait."""

    low: int = 0
    high: int = 0

    @classmethod
    def of(cls, y: Tensor, ignore_index: int | None) -> "LabelRange":
        if y.numel() == 0:
            return cls()
        counted = y.masked_fill(y == (VOID_LABEL if ignore_index is None else ignore_index), 0)
        return cls(*torch.stack(counted.aminmax()).tolist())

    def check(self, classes: int) -> None:
        if self.low < 0 or self.high >= classes:
            raise ValueError(
                f"label {self.low if self.low < 0 else self.high} is not one of the model's "
                f"{classes} classes (0 to {classes - 1}); if it marks void, pass it as ignore_index"
            )
