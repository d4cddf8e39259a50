"""Labels as people store them, made uniform and checked on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sat_ext.ops.arguments import VOID_LABEL, ignored_label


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


def as_target(
    target: int | Tensor | None, logits: Tensor, ignore_index: int | None
) -> Tensor | None:
    """A target class or scene as one image's label, given some logits of the model."""
    if target is None:
        return None
    target = torch.as_tensor(target, device=logits.device)
    size = logits.shape[2:] if logits.shape[2:].numel() > 1 else ()
    while target.ndim > len(size) and len(target) == 1:
        target = target[0]
    if target.is_floating_point() or target.ndim not in (0, len(size)):
        wanted = "a class index or a map of them" if size else "one class index"
        raise ValueError(f"target must be {wanted}, not {target.dtype} {list(target.shape)}")
    target = target.long()
    # Only a scene may leave some of its pixels open.
    labels = LabelRange.of(target, ignore_index) if target.ndim else LabelRange(*[int(target)] * 2)
    if labels.low < 0 or labels.high >= logits.shape[1]:
        raise ValueError(
            f"target {labels.low if labels.low < 0 else labels.high} is not one of the model's "
            f"{logits.shape[1]} classes"
        )
    if (target == ignored_label(ignore_index, logits.shape[1])).all():
        raise ValueError("the target is all void, so there is nothing to aim at")
    return target if target.ndim else target.expand(size)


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
