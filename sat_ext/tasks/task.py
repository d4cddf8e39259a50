"""The base of all tasks, whose defaults need nothing but `loss` and `success`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Task(ABC):
    """Subclass it with `loss` and `success`, and pass an instance as `task=`.

    `output` is whatever the model returned for N images. `target` is their labels, or the attack's
    `target=` once for each image, or with neither the model's output for the clean images.
    """

    goal: ClassVar[float] = 0.75
    """The success rate for which the smallest radius is sought, unless the caller names one."""
    dense: ClassVar[bool] = False
    """Whether an image has many labels, so that fewer images make a batch."""

    @abstractmethod
    def loss(self, output: Any, target: Any) -> Tensor:
        """[N]: what an attack climbs and a defense descends, through autograd."""

    @abstractmethod
    def success(self, output: Any, target: Any) -> Tensor:
        """[N]: whether each image is fooled, or on how many of the labels that `count` counts."""

    def count(self, output: Any, target: Any) -> Tensor | int:
        """How many successes each image could have."""
        return 1

    def read(self, output: Any) -> Any:
        """The part of the model's output that the other methods get."""
        return output

    def predict(self, output: Any) -> Any:
        """The target that stands in for a label, from the output for clean images."""
        return tree_map_only(Tensor, Tensor.detach, output)

    def labels(self, y: Any, x: Tensor) -> Any:
        """The user's labels of the batch `x`, as the other methods take them."""
        return tree_map_only(Tensor, lambda labels: labels.to(x.device), y)

    def summarise(self, target: Any) -> Tensor | None:
        """A few numbers from which `check` can tell bad labels, computed without waiting."""
        return None

    def check(self, summary: list[float], output: Any) -> None:  # noqa: B027 (it is optional)
        """Refuse labels with this summary if they do not suit a model with such an output."""

    def for_output(self, output: Any, x: Tensor) -> "Task":
        """The task for a model that returns `output` for the images `x`."""
        return self

    def aimed(self, target: Any, output: Any, x: Tensor) -> tuple["Task", Tensor]:
        """The task of a targeted attack, and the user's `target=` as one image's target."""
        return self, torch.as_tensor(target, device=x.device)

    def aligned(self, output: Any, target: Any) -> Any:
        """The output at the size of the target."""
        return output

    def classes(self, output: Any) -> int | None:
        """How many classes an attack could drive the images to, if the task has classes."""
        return None

    def objective(self, cap: float | None = None, until_fooled: bool = False) -> Callable[..., Any]:
        """What PGD climbs. The arguments shape a cross-entropy, and no other loss."""
        return TaskLoss(self)

    def margin(self, output: Any) -> Any:
        """The objective of the default attack, calibrated on the output for some clean images."""
        return TaskLoss(self)

    def training_loss(
        self, output: Any, target: Any, label_smoothing: float = 0.0, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each image's summed loss, and its share of the count that the total is divided by."""
        loss = per_image(self.loss(output, target), "loss")
        return loss, torch.ones_like(loss)

    def tally(self, output: Any, clean: Any, y: Any, kept: Tensor) -> Tensor:
        """Sums over the `kept` images, from which `scores` follow. `clean` is from `predict`."""
        return kept.new_zeros(0, dtype=torch.int64)

    def scores(self, tally: list[float], labelled: bool) -> dict[str, Any]:
        """The task's own fields of `Scores`, from the sum of all batches' tallies."""
        return {}

    @property
    def is_cross_entropy(self) -> bool:
        """Whether `loss` is the built-in one, which fused kernels and class targets may assume."""
        return False

    @property
    def replayable(self) -> bool:
        """Whether a CUDA graph may stand in for this task's Python. A user's code always runs."""
        return type(self).__module__.startswith("sat_ext.")


@dataclass(frozen=True)
class TaskLoss:
    """A task's own loss as an objective. It ignores the settings of a margin loss."""

    task: Task

    def __call__(self, output: Any, target: Any, *_: Tensor) -> tuple[Tensor, Tensor]:
        loss = per_image(self.task.loss(output, target), "loss")
        return loss, torch.ones_like(loss)

    def smooth_success(self, output: Any, target: Any) -> Tensor:
        """The successes, with ties broken by the loss."""
        loss = self.task.loss(output, target).float().nan_to_num()
        return (self.task.success(output, target) + 1e-3 * loss.atan()).sum()


def per_image(values: Tensor, method: str) -> Tensor:
    """A mean over the batch would broadcast without an error, and give wrong rates."""
    if not isinstance(values, Tensor) or values.ndim != 1:
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"a task's {method} must return one value an image, [N], not {found}")
    return values
