"""Classification, and segmentation, which is the classification of every pixel."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sat_ext import ops
from sat_ext.ops.arguments import VOID_LABEL, ignored_label
from sat_ext.tasks import logits as reading
from sat_ext.tasks.logits import OTHER_TASK, class_labels
from sat_ext.tasks.losses import CrossEntropy, MarginLoss
from sat_ext.tasks.task import Task


@dataclass(frozen=True)
class Classification(Task):
    """Logits [N, C] or [N, C, H, W], against class indices or probabilities. It is the default.

    An attack succeeds where the top class is not the label or, if it is targeted, is the target.
    """

    ignore_index: int | None = None
    """The label that counts in no loss and no score: 255 by default, unless that is a class."""
    output: int | str | None = None
    """The index or key of the logits, for a model that returns several things."""
    targeted: bool = field(default=False, repr=False)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        total, _ = self._cross_entropy(output, target, 0.0, None)
        return -total if self.targeted else total

    def success(self, output: Tensor, target: Tensor) -> Tensor:
        agrees = self.predict(self.aligned(output, target)) == class_labels(target)
        return _per_image((agrees == self.targeted) & self._counted(output, target))

    def count(self, output: Tensor, target: Tensor) -> Tensor:
        return _per_image(self._counted(output, target))

    def read(self, output: Any) -> Tensor:
        return reading.logits_of(output, self.output)

    def predict(self, output: Tensor) -> Tensor:
        return (output.flatten(1) if output.shape[2:].numel() == 1 else output).max(1).indices

    def labels(self, y: Any, x: Tensor) -> Tensor:
        """As int64 [N] or [N, H, W], or as float32 probabilities [N, C] or [N, C, H, W]."""
        if not isinstance(y, Tensor):
            raise TypeError(f"labels must be a tensor, not {type(y).__name__}")
        if y.ndim == 0 or len(y) != len(x):
            raise ValueError(f"got {len(x)} images, but labels of shape {list(y.shape)}")
        y = y.to(x.device)
        if y.ndim in (2, x.ndim) and y.shape[1] == 1:
            y = y.squeeze(1)
        if y.ndim in (1, x.ndim - 1) and not y.is_floating_point():
            return y.long()
        y = y.detach().to(torch.promote_types(y.dtype, torch.float32))
        # A model with one logit is trained on the probability of class 1.
        return y if y.ndim in (2, x.ndim) else torch.stack([1 - y, y], 1)

    def summarise(self, target: Tensor) -> Tensor | None:
        if target.numel() == 0:
            return None
        if target.is_floating_point():
            return torch.maximum((target.sum(1) - 1).abs().max(), -target.min())[None]
        void = VOID_LABEL if self.ignore_index is None else self.ignore_index
        return torch.stack(target.masked_fill(target == void, 0).aminmax())

    def check(self, summary: list[float], output: Tensor) -> None:
        classes = output.shape[1]
        if len(summary) == 1 and not summary[0] < 0.02:
            raise ValueError(
                "the labels are neither integer class indices nor probabilities that sum to 1; "
                "if an image can have several classes, pass task="
            )
        if len(summary) == 2 and (summary[0] < 0 or summary[1] >= classes):
            raise ValueError(
                f"label {summary[summary[0] >= 0]:.0f} is not one of the model's {classes} "
                f"classes (0 to {classes - 1}); if it marks void, pass it as ignore_index"
            )

    def for_output(self, output: Tensor, x: Tensor) -> Task:
        if len(output) != len(x) or (output.shape[2:].numel() > 1 and output.ndim != x.ndim):
            raise ValueError(
                f"for images of {list(x.shape)} the model returns {list(output.shape)}, which are "
                f"no class logits: {OTHER_TASK}"
            )
        reading.refuse_probability(output)
        if type(self) is Classification and output.shape[2:].numel() > 1:
            return Segmentation(**vars(self))
        return self

    def aimed(self, target: Any, output: Tensor, x: Tensor) -> tuple[Task, Tensor]:
        target, classes = torch.as_tensor(target), output.shape[1]
        size = output.shape[2:] if output.shape[2:].numel() > 1 else ()
        while target.ndim > len(size) and len(target) == 1:
            target = target[0]
        if target.is_floating_point() or target.ndim not in (0, len(size)):
            wanted = "a class index or a map of them" if size else "one class index"
            raise ValueError(f"target must be {wanted}, not {target.dtype} {list(target.shape)}")
        values, void = set(target.long().unique().tolist()), self._void(output)
        # Only a scene may leave some of its pixels open.
        if wrong := values - set(range(classes)) - ({void} if target.ndim else set()):
            raise ValueError(f"target {min(wrong)} is not one of the model's {classes} classes")
        if values == {void}:
            raise ValueError("the target is all void, so there is nothing to aim at")
        target = target.to(x.device, torch.int64)
        return replace(self, targeted=True), target if target.ndim else target.expand(size)

    def aligned(self, output: Tensor, target: Tensor) -> Tensor:
        return reading.aligned(output, target)

    def classes(self, output: Tensor) -> int:
        return output.shape[1]

    def objective(self, cap: float | None = None, until_fooled: bool = False) -> Any:
        if not self.is_cross_entropy:
            return super().objective()
        return CrossEntropy(cap, self.ignore_index, self.targeted, until_fooled)

    def margin(self, output: Tensor) -> Any:
        if not self.is_cross_entropy:
            return super().margin(output)
        return MarginLoss.of(output, self.ignore_index, self.targeted)

    def training_loss(
        self, output: Any, target: Any, label_smoothing: float = 0.0, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `cross_entropy` sums and counts them, with its `label_smoothing` and `weight`."""
        if not self.is_cross_entropy:
            return super().training_loss(output, target)
        return self._cross_entropy(output, target, label_smoothing, weight)

    def _cross_entropy(
        self, output: Tensor, target: Tensor, label_smoothing: float, weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        logits, counted = self.aligned(output, target), self._counted(output, target)
        if target.is_floating_point():
            logits = logits.to(torch.promote_types(logits.dtype, target.dtype))
            losses = F.cross_entropy(
                logits, target, weight, reduction="none", label_smoothing=label_smoothing
            )
            return _per_image(losses), _per_image(counted)
        options: Any = {"ignore_index": self.ignore_index, "label_smoothing": label_smoothing}
        losses = ops.capped_cross_entropy(logits, target, weight=weight, **options)
        counts = counted if weight is None else weight[target * counted] * counted
        return _per_image(losses), _per_image(counts)

    def tally(self, output: Tensor, clean: Tensor, y: Tensor | None, kept: Tensor) -> Tensor:
        """The confusion matrix's diagonal, row sums and column sums, since whole it can be huge."""
        found, truth = self.predict(output), clean if y is None else class_labels(y)
        counted = self._counted(output, truth) & kept.view(-1, *[1] * (truth.ndim - 1))
        sums = found.new_zeros(3, output.shape[1])
        rows = ((found, counted & (found == truth)), (truth * counted, counted), (found, counted))
        for row, (classes, which) in zip(sums, rows, strict=True):
            row.index_add_(0, classes.flatten(), which.flatten().long())
        changes = torch.stack([found != clean, clean == truth]) & counted
        return torch.cat([changes.flatten(1).sum(1), sums.flatten()])

    def scores(self, tally: list[float], labelled: bool) -> dict[str, Any]:
        changed, clean_right, *sums = map(int, tally)
        right, truths, predicted = torch.tensor(sums, device="cpu").view(3, -1).tolist()
        if not (total := sum(truths)):
            raise ValueError("every label is void, so there is nothing to score")
        scores = {"fooling_rate": changed / total, "predicted": tuple(predicted)}
        if not labelled:
            return scores
        unions = (a + b - both for both, a, b in zip(right, truths, predicted, strict=True))
        iou = tuple(both / n if n else None for both, n in zip(right, unions, strict=True))
        present = [value for value in iou if value is not None]
        return scores | {
            "accuracy": sum(right) / total,
            "clean_accuracy": clean_right / total,
            "chance_accuracy": sum(map(math.prod, zip(truths, predicted, strict=True))) / total**2,
            "mean_iou": sum(present) / len(present),
            "class_iou": iou,
        }

    def _void(self, output: Tensor) -> int:
        return ignored_label(self.ignore_index, output.shape[1])

    def _counted(self, output: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return torch.ones_like(target[:, 0], dtype=torch.bool)
        return target != self._void(output)

    @property
    def is_cross_entropy(self) -> bool:
        return type(self).loss is Classification.loss


class Segmentation(Classification):
    """What `Classification` becomes for dense logits. Rates are shares of the labelled pixels."""

    goal: ClassVar[float] = 0.95
    dense: ClassVar[bool] = True


def _per_image(values: Tensor) -> Tensor:
    return values.unsqueeze(-1).flatten(1).sum(1)


def as_task(task: Task | None, ignore_index: int | None, model: nn.Module | None = None) -> Task:
    """From the arguments of a public function: classification, unless the model says otherwise."""
    if task is None:
        for module in (model, getattr(model, "network", None)):
            problem = getattr(getattr(module, "config", None), "problem_type", None)
            if problem in ("multi_label_classification", "regression"):
                raise ValueError(f"the model's config says that it is for {problem}: {OTHER_TASK}")
            if getattr(module, "num_classes", None) == 0:
                raise ValueError(f"the model has no classes, and returns embeddings: {OTHER_TASK}")
        return Classification(ignore_index)
    if not isinstance(task, Task):
        raise TypeError(f"task must be an instance of sat_ext.tasks.Task, not {task!r}")
    if ignore_index is None:
        return task
    if not isinstance(task, Classification):
        raise TypeError("ignore_index is for class labels; a task of your own decides what counts")
    return replace(task, ignore_index=ignore_index)
