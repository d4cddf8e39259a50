"""A threat at work on one device: the arithmetic that every attack and defense goes through."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from sat_ext import ops
from sat_ext.runtime.pixels import PixelSpace, delta_dtype


@dataclass(frozen=True)
class Ball(ABC):
    """The perturbations that a threat allows, for images like `like`.

    A `delta` has one row for each heap, and is added to the images as they are, normalised or not.
    Radii and step sizes are in pixel units, and have one row or one for each heap. No method waits
    for a GPU.
    """

    space: PixelSpace
    like: Tensor
    """One image, as a batch."""
    radius: Tensor
    scale: Tensor | None = None
    """What one pixel unit is in each element of `delta`: the mask over `std`. None stands for 1."""
    diagonal: float = 1.0
    """The norm of a change of every free pixel by one."""
    free: int = 1
    """How many elements of an image the mask leaves free."""

    @staticmethod
    @abstractmethod
    def norm(change: Tensor) -> Tensor:
        """The size of each row of a change of the pixels."""

    @abstractmethod
    def step_(self, delta: Tensor, grad: Tensor, size: Tensor) -> None:
        """Take the steepest step of this size up the gradient, and project."""

    @abstractmethod
    def project_(self, delta: Tensor) -> None:
        """Move `delta` to the nearest point of the ball."""

    def heap_step_(
        self, delta: Tensor, x_adv: Tensor, x: Tensor, grad: Tensor, sharedness: int, size: Tensor
    ) -> None:
        """Step along each heap's summed gradient, and write the perturbed `x` into `x_adv`."""
        self.step_(delta, ops.heap_sum(grad, sharedness, skip_nonfinite=True), size)
        self.apply(x, delta, sharedness, out=x_adv)

    def gradient_step_(self, delta: Tensor, grad: Tensor, size: Tensor) -> None:
        """Step along `grad` itself, as far as a step of this size into a corner goes, and project.

        Unlike its sign, a small and so uncertain element of the gradient hardly moves a pixel.
        """
        direction = normalised(self.scaled(grad)) * (size * (self.free**0.5 / self.diagonal))
        self.project_(delta.add_(self.scaled(direction)))

    def apply(self, x: Tensor, delta: Tensor, sharedness: int, out: Tensor | None = None) -> Tensor:
        """The perturbed images, clipped to the pixel range, in the dtype of `x` or in `out`."""
        if out is None:
            return self.space.perturb(x, delta, sharedness)
        return ops.heap_apply(x, delta, sharedness, bounds=self.space.tensor_bounds(x), out=out)

    def with_radius(self, radius: Tensor) -> Self:
        return replace(self, radius=radius.view(-1, *[1] * (self.like.ndim - 1)))

    def split(self) -> tuple[Self, Tensor, Tensor]:
        """A hashable rest, and the tensors that a CUDA graph must take as inputs."""
        nothing: Any = None
        scale = self.radius.new_empty(0) if self.scale is None else self.scale
        return replace(self, like=nothing, radius=nothing, scale=None), self.radius, scale

    def joined(self, x: Tensor, radius: Tensor, scale: Tensor) -> Self:
        """The ball that `split` took apart."""
        return replace(self, like=x[:1], radius=radius, scale=scale if len(scale) else None)

    def zeros(self, heaps: int | None = None) -> Tensor:
        """No perturbation, in the images' memory layout, which the fused kernels need."""
        rows = self.like.expand(heaps or len(self.radius), *self.like.shape[1:])
        channels_last = rows.ndim == 4 and not self.like.is_contiguous() and rows.stride(1) == 1
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return torch.zeros_like(rows, dtype=delta_dtype(rows), memory_format=layout)

    def start(self, heaps: int | None = None) -> Tensor:
        """A random point inside the ball for each heap."""
        return self._spread(self._draws(heaps).uniform_(-1, 1))

    def noise(self, generator: torch.Generator | None = None) -> Tensor:
        """The control that an attack must beat: random signs, as large as each radius allows."""
        return self._spread(self._draws(None).bernoulli_(generator=generator).mul_(2).sub_(1))

    def scaled(self, pixels: Tensor) -> Tensor:
        """A radius or a step size, as what it amounts to in each element of `delta`."""
        return pixels if self.scale is None else pixels * self.scale

    def _draws(self, heaps: int | None) -> Tensor:
        # Always contiguous, so that a seed gives the same draws whatever the images' layout.
        return self.radius.new_empty((heaps or len(self.radius), *self.like.shape[1:]))

    def _spread(self, draws: Tensor) -> Tensor:
        each = self.radius if self.diagonal == 1 else self.radius / self.diagonal
        return torch.mul(draws, self.scaled(each), out=self.zeros(len(draws)))


def normalised(rows: Tensor) -> Tensor:
    """Each row at a Euclidean length of 1, however tiny or huge it is. Zeros stay zeros."""
    others = tuple(range(1, rows.ndim))
    rows = rows / rows.abs().amax(others, keepdim=True).clamp_min(1e-37)
    return rows / torch.linalg.vector_norm(rows, dim=others, keepdim=True).clamp_min(1)
