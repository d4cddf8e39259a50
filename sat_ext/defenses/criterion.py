"""What all defenses share: their options, the mixed loss, and how their state is kept."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from sat_ext.accelerator import is_capturing
from sat_ext.runtime.model import infer, unwrap
from sat_ext.runtime.pixels import PixelSpace, Statistic, delta_dtype
from sat_ext.runtime.ranks import Ranks
from sat_ext.runtime.transfer import to_lists
from sat_ext.tasks import Task, as_task
from sat_ext.threats import Ball, Threat, as_threat

# Random erasing fills up to a third of an image with normal noise, up to a third of which lies
# outside the pixel range. A wrong mean or std puts more values outside, or puts them further.
_ERASED_SHARE, _ERASED_EXTREME = 0.15, 7.0


class Criterion(nn.Module):
    """`(1 - sigma) * loss(x) + sigma * loss(perturb(x))`, from one pass of the model over both.

    A defense defines `perturb`. The trainer may replay it as a CUDA graph, so it never waits for
    the device, and what lasts between steps is written in place. The model is no submodule:
    `state_dict()` and `to()` cover the defense's own state alone.

    Args:
        model: As you train it: DDP and `torch.compile` wrappers are fine.
        eps: The l-infinity radius, in pixel units. For another norm, give `threat` instead.
        sigma: The weight of the perturbed images' loss. At 0 or 1 the unused half is dropped.
        task: What the model is for; classification or segmentation by default.
        label_smoothing, weight, ignore_index: As in `cross_entropy`, and for that loss only.
        bounds, mean, std: The images are `(pixel - mean) / std`, with pixels within `bounds`.
        across_ranks: Treat the batches of all ranks, which must be of one size, as one batch.
        fast: False attacks the model as it is: no rewriting, lower precision or CUDA graph.
    """

    command_defaults: ClassVar[dict[str, Any]] = {}
    """Defaults of `sat-ext train` that the constructor does not state, such as `eps`."""
    takes_dense_labels: ClassVar[bool] = True
    """Whether the defense can train a segmentation model."""
    model: nn.Module

    def __init__(
        self,
        model: nn.Module,
        eps: float | None = None,
        sigma: float = 0.5,
        *,
        threat: Threat | None = None,
        task: Task | None = None,
        label_smoothing: float = 0.1,
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        bounds: Sequence[float] = (0.0, 1.0),
        mean: Statistic = None,
        std: Statistic = None,
        across_ranks: bool = False,
        fast: bool = True,
    ) -> None:
        super().__init__()
        for name, share in (("sigma", sigma), ("label_smoothing", label_smoothing)):
            if not 0 <= share <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {share}")
        object.__setattr__(self, "model", model)
        self.task = as_task(task, ignore_index, unwrap(model))
        self.threat, self.space = as_threat(eps, threat), PixelSpace.of(bounds, mean, std)
        self.threat.check(self.space)
        self.sigma, self.label_smoothing, self.weight = sigma, label_smoothing, weight
        self.across_ranks, self.fast = across_ranks, fast
        self.logits: Any = None
        """The model's output in the last call, detached. That of clean images comes first."""
        self._updates: list[Callable[[], Any]] = []

    @classmethod
    def arguments(cls) -> dict[str, Any]:
        """The constructor's arguments and their defaults. They are the settings that it reads."""
        return {name: parameter.default for name, parameter in signature(cls).parameters.items()}

    @classmethod
    def defaults(cls, batch_size: int) -> dict[str, Any]:
        """The defaults of `sat-ext train` for this defense."""
        return cls.arguments() | cls.command_defaults

    @property
    def shares(self) -> tuple[float, float]:
        """The weights in the loss of the clean batch, and of the one that `perturb` returns."""
        return 1 - self.sigma, self.sigma

    def perturb(self, x: Tensor, y: Any, ball: Ball) -> Tensor:
        """The images `x`, each moved within `ball`."""
        raise NotImplementedError

    def start_epoch(self, epoch: int) -> None:
        """Do the work that no graph can replay. The trainer calls it; other loops need not."""

    def forward(self, x: Tensor, y: Any = None) -> Tensor:
        """The loss of a batch. Without labels, the model's own predictions stand in for them."""
        images, y, summary = _uncompiled(self._before)(x, y)
        return _uncompiled(self._after)(self.model(images), y, summary)

    def loss(self, output: Any, y: Any) -> Tensor:
        """From the output for the clean and the perturbed images. Void labels have a loss of 0."""
        shares = [share for share in self.shares if share]
        y = tree_map_only(Tensor, lambda labels: torch.cat([labels] * len(shares)), y)
        sums, counts = self.task.training_loss(output, y, self.label_smoothing, self.weight)
        parts = zip(shares, sums.tensor_split(len(shares)), strict=True)
        total = torch.stack([share * part.sum() for share, part in parts]).sum()
        return self.mean(total, counts.tensor_split(len(shares))[0].sum())

    def mean(self, total: Tensor, count: Tensor) -> Tensor:
        """Across ranks it is the mean over all labels, once DDP has averaged the gradients."""
        count = self.ranks.sum(count) / self.ranks.world
        return total / count.where(count > 0, 1)

    @property
    def ranks(self) -> Ranks:
        """The processes that each hold a part of the batch."""
        return Ranks.of(self.across_ranks)

    def infer(self, x: Tensor) -> Any:
        """The model's output in eval mode, without gradients."""
        return infer(unwrap(self.model), x, self.task.read)

    def on_backward(self, update: Callable[[], Any]) -> None:
        """Change lasting state once this call's loss is learnt from, and so never in validation."""
        self._updates.append(update)

    def recall(self, name: str, rows: int, x: Tensor, ball: Ball | None = None) -> Tensor:
        """The buffer `name`, fitted to the images `x`. If it is still empty, `rows` of zeros.

        Perturbations give their `ball`. Under a user's loss they then start at random, since a
        distance from the clean output has no gradient at zero.
        """
        state = getattr(self, name).to(x.device, delta_dtype(x))
        if not (len(state) or ball is None or self.task.is_cross_entropy):
            state = self.ranks.broadcast(ball.start(rows))
        elif not len(state):
            state = state.new_zeros(rows, *x.shape[1:])
        elif state.shape[2:] != x.shape[2:]:
            state = F.interpolate(state, x.shape[2:])
        self.on_backward(lambda: setattr(self, name, state))
        return state

    def _before(self, x: Tensor, y: Any) -> tuple[Tensor, Any, list[float]]:
        self._updates = []
        if self.weight is not None:
            with torch.inference_mode(False):  # Training will use what a validation moved.
                self.weight = self.weight.to(x.device)
        y = self.task.predict(self.infer(x)) if y is None else self.task.labels(y, x)
        (clean, attacked), pixels = self.shares, x.detach()
        extremes: list[float] = []
        summary: list[float] = []
        if not is_capturing(x):  # One wait, before the model has given the GPU any work.
            of_images = self.space.summarise(x) if attacked else None
            extremes, summary = to_lists(of_images, self.task.summarise(y))
        perturbed = x
        if attacked and len(x):
            self.threat.check(self.space, x.shape[1:])
            inside = self.within_bounds(pixels, extremes)
            perturbed = self.perturb(inside, y, self.threat.ball(self.space, x))
            perturbed = perturbed if inside is pixels else perturbed + (pixels - inside)
        # Together, so that BatchNorm sees the mixture, and counts one batch.
        return torch.cat([x, perturbed]) if clean and attacked else perturbed, y, summary

    def within_bounds(self, x: Tensor, extremes: list[float]) -> Tensor:
        """`x`, or if it was randomly erased a clipped copy. Other images outside are refused."""
        try:
            self.space.check_range(extremes, x.dtype)
            return x
        except ValueError:
            normalised = self.space != PixelSpace(self.space.bounds)
            low, high = (torch.as_tensor(b).to(x) for b in self.space.tensor_bounds(x))
            erased = ((x < low - 0.02) | (x > high + 0.02)).float().mean() < _ERASED_SHARE
            if not (normalised and erased and x.abs().max() < _ERASED_EXTREME):
                raise
            return x.clamp(low, high)

    def _after(self, output: Any, y: Any, summary: list[float]) -> Tensor:
        output = self.task.aligned(self.task.read(output), y)
        if summary:
            self.task.check(summary, output)
        self.logits = tree_map_only(Tensor, Tensor.detach, output)
        loss = self.loss(output, y)
        updates, self._updates = self._updates, []

        def learn(_: Tensor) -> None:
            while updates:
                updates.pop(0)()

        if updates and loss.requires_grad:
            loss.register_hook(learn)
        return loss

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *more: Any) -> None:
        # A fresh criterion has not met the images yet, so its state takes the saved shape.
        for name, kept in self.named_buffers():
            if (saved := state_dict.get(prefix + name, kept)).shape != kept.shape:
                setattr(self, name, torch.empty_like(saved, device=kept.device))
        super()._load_from_state_dict(state_dict, prefix, *more)


class PlainLoss(Criterion):
    """No defense: the task's own loss on the clean images."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, 0.0, 0.0, **options)


def _uncompiled(method: Any) -> Any:
    """Only the model is worth compiling. As a decorator, this would import the compiler."""
    return torch.compiler.disable(method) if torch.compiler.is_compiling() else method
