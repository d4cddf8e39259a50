"""The heap adversary: PGD with one perturbation for each heap of images."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from sat_ext.accelerator import Execution, is_capturing
from sat_ext.attacks.ascent import Ascent, Rule, Steps
from sat_ext.attacks.objective import PAPER_CAP, CappedLoss
from sat_ext.runtime import ranks
from sat_ext.runtime.labels import LabelRange, as_labels
from sat_ext.runtime.pixels import PixelSpace, Statistic, delta_dtype


class HeapAdversary:
    """`adversary(x, y)` returns `x` with one perturbation for each `sharedness` consecutive images.

    With `sharedness=1` it is ordinary PGD. Keep the object between batches: its first call
    prepares the model. Its numeric attributes may be changed between calls.

    Args:
        model: Returns logits [N, C] or [N, C, H, W]. It runs in eval mode and is left as it was.
        eps: The l-infinity radius, in pixel units.
        sharedness: Images a heap. The last heap may be short.
        steps: Gradient steps.
        step_size: In pixel units; `2 * eps / steps` by default.
        cap: Where the loss of an image or pixel stops counting; None for never.
        random_start: Start uniformly within the ball, not at zero.
        bounds, mean, std: The images are `(pixel - mean) / std`, with pixels within `bounds`.
        ignore_index: The label that is left out; 255 by default, unless that is a class.
        across_ranks: Cut heaps from the batches of all ranks end to end. All ranks must then call
            it together, with batches of one size.
        fast: False runs the model as it is: no rewriting, lower precision or CUDA graph.
    """

    def __init__(
        self,
        model: nn.Module,
        eps: float,
        sharedness: int = 1,
        steps: int = 4,
        *,
        step_size: float | None = None,
        cap: float | None = PAPER_CAP,
        random_start: bool = True,
        bounds: Sequence[float] = (0.0, 1.0),
        mean: Statistic = None,
        std: Statistic = None,
        ignore_index: int | None = None,
        across_ranks: bool = False,
        fast: bool = True,
    ) -> None:
        self.eps, self.sharedness, self.steps, self.step_size = eps, sharedness, steps, step_size
        self.cap, self.random_start, self.ignore_index = cap, random_start, ignore_index
        self.across_ranks = across_ranks
        self.space = PixelSpace.of(bounds, mean, std)
        self._ascent = Ascent(model, fast)
        self._check_settings()

    @property
    def execution(self) -> Execution | None:
        """Which path the last call took, and why."""
        return self._ascent.execution

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(x, y)
        x = x.detach()
        return self.space.perturb(x, *self._search(x, as_labels(y, x)))

    def _search(self, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
        """The perturbations in tensor units, and how many images each is for."""
        self._check_settings()
        label_range = LabelRange()
        if not is_capturing(x):
            self.space.check_images(x)
            label_range = LabelRange.of(y, self.ignore_index)
        if len(x) == 0:
            return torch.zeros_like(x, dtype=delta_dtype(x)), 1

        # A heap that crosses ranks is cut into equal parts that do not.
        spread = self.across_ranks and ranks.world_size() > 1
        part = math.gcd(len(x), self.sharedness) if spread else self.sharedness
        parts = self.sharedness // part
        rule = Rule(
            CappedLoss(self.cap, self.ignore_index),
            self.space,
            part,
            reduce=partial(ranks.sum_parts, parts=parts) if parts > 1 else None,
        )
        unit = self.space.to_tensor_units(x.new_ones((1,) * x.ndim, dtype=delta_dtype(x)))
        size = 2 * self.eps / self.steps if self.step_size is None else self.step_size
        steps = Steps(unit * self.eps, unit.new_full((self.steps, *unit.shape), size) * unit)

        delta = torch.zeros_like(x[: math.ceil(len(x) / part)], dtype=unit.dtype)
        if self.random_start:
            heaps = math.ceil(len(x) * (ranks.world_size() if spread else 1) / self.sharedness)
            start = unit.new_empty((heaps, *x.shape[1:])).uniform_(-1, 1)
            if parts > 1:  # The ranks' seeds may differ, but a heap has one start.
                start = ranks.from_first_rank(start)
            torch.mul(
                ranks.own_rows(start, parts, len(delta)) if spread else start, steps.eps, out=delta
            )
        return self._ascent(rule, steps, delta, x, (y,), label_range=label_range)[0], part

    def _check_settings(self) -> None:
        self.space.check_radius(self.eps)
        if self.step_size is not None:
            self.space.check_radius(self.step_size, "step_size")
        for name, count in (("sharedness", self.sharedness), ("steps", self.steps)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
        if self.cap is not None and not self.cap > 0:
            raise ValueError(f"cap must be positive or None, not {self.cap}")
