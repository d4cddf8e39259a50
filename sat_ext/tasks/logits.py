"""Finding the logits in a model's output, where there is one sensible reading of it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

OTHER_TASK = "for another kind of model than a classifier or a segmenter, pass task="
_NOT_LOGITS = re.compile("box|embed|hidden|pool|feature|quer")


def logits_of(output: Any, choice: int | str | None = None) -> Tensor:
    """The logits [N, C, ...] in whatever a model returned, or in its part `choice`."""
    if not isinstance(output, Tensor):
        return logits_of(_part(output, choice))
    if output.ndim == 0 or not output.is_floating_point():
        raise ValueError(
            f"the model must return logits [N, C, ...], not {output.dtype} {list(output.shape)}"
        )
    if output.ndim == 1 or output.shape[1] == 1:
        # A sigmoid of one logit is the softmax of 0 and that logit.
        logit = output[:, None] if output.ndim == 1 else output
        return torch.cat([torch.zeros_like(logit), logit], 1)
    return output


def _part(output: Any, choice: int | str | None) -> Any:
    parts: dict[Any, Any]
    if isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, tuple | list):
        parts = output._asdict() if hasattr(output, "_asdict") else dict(enumerate(output))
    else:
        names = ("logits", "out", str(choice))
        parts = {name: getattr(output, name) for name in names if hasattr(output, name)}
    listed = ", ".join(
        f"{key!r} {list(part.shape[1:]) if isinstance(part, Tensor) else type(part).__name__}"
        for key, part in parts.items()
    )
    if choice is not None:
        by_place = dict(enumerate(parts.values())) if isinstance(choice, int) else {}
        if choice not in (parts := by_place | parts):
            raise ValueError(f"the model has no output {choice!r}, only {listed}")
        return parts[choice]
    # A scalar, such as a loss, cannot be the logits.
    keys = [key for key, part in parts.items() if getattr(part, "ndim", part is not None)]
    if not keys:
        raise TypeError(f"the model returned {type(output).__name__}, which holds no logits")
    named = [key for key in ("logits", "out") if key in keys]
    others = [key for key in keys if _NOT_LOGITS.search(str(key))]
    if any("box" in key for key in others) or (others == keys and not named):
        raise ValueError(f"the model returns {listed}, which are no class logits: {OTHER_TASK}")
    if len(keys := named[:1] or keys) > 1:
        raise ValueError(
            f"cannot tell which of the model's outputs are the logits: {listed}. Choose one, "
            f"as in task=Classification(output={keys[-1]!r}) or --output {keys[-1]}"
        )
    return parts[keys[0]]


def refuse_probability(logits: Tensor) -> None:
    """A model's one output, read as a logit, would always mean class 1 if it is a probability."""
    if logits.shape[1] == 2 and logits[:, 1].numel() >= 8:
        other, low, high = torch.stack([logits[:, 0].abs().max(), *logits[:, 1].aminmax()]).tolist()
        # An untrained model's logits may lie in [0, 1] too, but close together and off the ends.
        if other == 0 <= low <= high <= 1 and (high - low > 0.2 or high < 1e-3 or low > 0.99):
            raise ValueError(
                "the model's one output lies in [0, 1], so it looks like a probability: "
                "return the logit, from before the sigmoid"
            )


def fit_to_labels(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Resize dense logits to `size`, the shape of one image's label."""
    if logits.shape[2:] == tuple(size):
        return logits
    if not size and logits.shape[2:].numel() == 1:
        return logits.flatten(1)
    if logits.ndim != len(size) + 2:
        raise ValueError(
            f"logits of shape {list(logits.shape[1:])} an image do not fit "
            f"labels of shape {list(size)} an image; {OTHER_TASK}"
        )
    return F.interpolate(logits, size, mode=("linear", "bilinear", "trilinear")[len(size) - 1])


def class_labels(y: Tensor) -> Tensor:
    """Labels as class indices: of soft ones, the likeliest class."""
    return y.argmax(1) if y.is_floating_point() else y


def aligned(logits: Tensor, y: Tensor) -> Tensor:
    """The logits at the size of the labels, be they class indices or probabilities."""
    if y.is_floating_point() and y.shape[1] != logits.shape[1]:
        raise ValueError(
            f"the labels read as probabilities of {y.shape[1]} classes, but the model has "
            f"{logits.shape[1]}: give integer class indices, or one probability for each class"
        )
    return fit_to_labels(logits, y.shape[1 + y.is_floating_point() :])
