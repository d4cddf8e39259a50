"""The units of an image tensor: its pixel range, and how it was normalised."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from sat_ext import ops
from sat_ext.runtime.transfer import to_lists

Statistic = float | Sequence[float] | Tensor | None
Bounds = tuple[float, float]


@dataclass(frozen=True)
class PixelSpace:
    """Tensors hold `(pixel - mean) / std`, for pixels within `bounds`. Radii are in pixel units."""

    bounds: Bounds = (0.0, 1.0)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, bounds: Sequence[float], mean: Statistic, std: Statistic) -> "PixelSpace":
        """The space that a caller's `bounds=`, `mean=` and `std=` describe."""
        if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
            raise ValueError(f"bounds must be finite (low, high) with low < high, not {bounds}")
        means, stds = _floats(mean, 0.0), _floats(std, 1.0)
        if not all(map(math.isfinite, means + stds)) or min(stds) <= 0:
            raise ValueError(f"mean must be finite and std positive, not {means} and {stds}")
        return cls((float(bounds[0]), float(bounds[1])), means, stds)

    @property
    def span(self) -> float:
        return self.bounds[1] - self.bounds[0]

    def check_radius(self, eps: float, name: str = "eps", largest: float | None = None) -> None:
        if eps > (largest := largest or self.span) * (1 + 1e-6):
            raise ValueError(
                f"{name}={eps:g} is wider than the {largest:g} that the pixel range {self.bounds} "
                f"allows: for grey levels write {eps:g}/255, or pass bounds=(0, 255) if the "
                "images are so"
            )

    def check_images(self, x: Tensor) -> None:
        """Refuse images that are not in this space. On a GPU this waits for them."""
        self.check_range(to_lists(self.summarise(x))[0], x.dtype)

    def summarise(self, x: Tensor) -> Tensor | None:
        """The least value of each channel and then the largest, computed without waiting."""
        if not x.is_floating_point():
            raise TypeError(f"images must be floating point, not {x.dtype}: divide by 255")
        if x.ndim < 2:
            raise ValueError(f"images must be a batch [N, C, ...], not {list(x.shape)}")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, x.shape[1]):
                raise ValueError(
                    f"{name} has {len(values)} values, but the images have {x.shape[1]} channel(s)"
                )
        if x.numel() == 0:
            return None
        others = [0, *range(2, x.ndim)]
        if len(self.mean) == len(self.std) == 1:  # One pass, and in the order of the memory.
            by_stride = sorted(range(x.ndim), key=x.stride, reverse=True)
            return torch.stack(x.detach().permute(by_stride).aminmax())
        return torch.cat([x.detach().amin(others), x.detach().amax(others)])

    def check_range(self, summary: list[float], dtype: torch.dtype) -> None:
        """Refuse images with this summary if they are not in this space."""
        lows, highs = summary[: len(summary) // 2], summary[len(summary) // 2 :]
        # Resizing and normalising round a little, and more so in half precision.
        slack = max(1e-5, 2 * torch.finfo(dtype).eps) * max(map(abs, self.bounds))
        for channel, (low, high) in enumerate(zip(lows, highs, strict=True)):
            mean, std = self.mean[channel % len(self.mean)], self.std[channel % len(self.std)]
            low, high = low * std + mean, high * std + mean
            if math.isnan(low):
                raise ValueError("the images hold NaN")
            if low < self.bounds[0] - slack or high > self.bounds[1] + slack:
                raise ValueError(
                    f"the images range over [{min(lows):.4g}, {max(highs):.4g}], so their pixels "
                    f"leave bounds={self.bounds}: pass the mean= and std= that they were "
                    "normalised with, or their bounds="
                )

    def holds_bytes(self, x: Tensor) -> bool:
        """Whether the images are whole grey levels, as those from 8-bit files are."""
        low, high = self.tensor_bounds(x)
        levels = (x.to(delta_dtype(x)) - low) * (255 / (high - low))
        return bool(((levels - levels.round()).abs() < 0.02).all())

    def to_tensor_units(self, change: Tensor) -> Tensor:
        """A change of pixels, shaped like a batch, as a change of the tensor."""
        return change if self.std == (1.0,) else change / _per_channel(self.std, change)

    def to_pixel_units(self, change: Tensor) -> Tensor:
        return change if self.std == (1.0,) else change * _per_channel(self.std, change)

    def tensor_bounds(self, x: Tensor) -> tuple[float | Tensor, float | Tensor]:
        """The least and the most that the elements of the batch `x` may be."""
        channels = range(max(len(self.mean), len(self.std)))
        low, high = (
            tuple(
                (bound - self.mean[c % len(self.mean)]) / self.std[c % len(self.std)]
                for c in channels
            )
            for bound in self.bounds
        )
        return (low[0], high[0]) if len(low) == 1 else (_per_channel(low, x), _per_channel(high, x))

    def perturb(self, x: Tensor, delta: Tensor, sharedness: int) -> Tensor:
        """`clip(x + delta)` in `x`'s dtype, no further from `x` than `delta` (in tensor units)."""
        bounds = self.tensor_bounds(x)
        if x.dtype == delta.dtype or x.dtype == torch.float64:
            return ops.heap_apply(x, delta.to(x.dtype), sharedness, bounds=bounds)
        # Rounding to nearest could leave the ball by half a grey level, so round towards x.
        wide = x.to(delta.dtype)
        exact = ops.heap_apply(wide, delta, sharedness, bounds=bounds)
        rounded = exact.to(x.dtype)
        overshot = (rounded - wide).abs() > (exact - wide).abs()
        return torch.where(overshot, torch.nextafter(rounded, x), rounded)


def delta_dtype(x: Tensor) -> torch.dtype:
    """Perturbations are at least fp32, whatever the images are."""
    return torch.promote_types(x.dtype, torch.float32)


def _floats(values: Statistic, default: float) -> tuple[float, ...]:
    if values is None:
        return (default,)
    return tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())


def _per_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    return _constant(values, like.ndim, delta_dtype(like), like.device)


# Kept, because a copy from the host cannot be captured and a CUDA graph reads these by address.
@cache
def _constant(
    values: tuple[float, ...], ndim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device).view(1, -1, *[1] * (ndim - 2))
