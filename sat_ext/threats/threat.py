"""A threat as the user names it: a norm, a radius, and where in the image it applies."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from sat_ext.runtime.pixels import PixelSpace, delta_dtype
from sat_ext.threats.ball import Ball
from sat_ext.units import Unit


@dataclass(frozen=True, eq=False)
class Threat:
    """Any change of the pixels whose norm is at most `eps`. Threats compare by value."""

    unit: ClassVar[Unit]
    ball_type: ClassVar[type[Ball]]

    eps: float
    """The radius in pixel units, before any normalisation."""
    mask: Tensor | None = field(default=None, repr=False)
    """Broadcasts against one image. A pixel may not change where it is 0, and freely where 1."""
    _placed: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", _radius(self.eps))
        if self.mask is not None:
            mask = torch.as_tensor(self.mask).detach().to("cpu", torch.float32, copy=True)
            if not (mask.min() >= 0 and 0 < mask.max() <= 1):
                raise ValueError("a mask's values must lie between 0 and 1, and not all be 0")
            object.__setattr__(self, "mask", mask)

    def __eq__(self, other: Any) -> bool:
        if type(other) is not type(self) or other.eps != self.eps:
            return False
        if self.mask is None or other.mask is None:
            return self.mask is other.mask
        return torch.equal(self.mask, other.mask)

    def __hash__(self) -> int:
        return hash((type(self), self.eps))

    def __str__(self) -> str:
        return self.unit.format(self.eps)

    def sized(self, eps: float) -> Self:
        """The same threat at another radius."""
        resized = copy.copy(self)  # It shares the mask, and its copies on the devices.
        object.__setattr__(resized, "eps", _radius(eps))
        return resized

    def norm(self, delta: Tensor) -> float:
        """The size of one change of the pixels."""
        return float(self.ball_type.norm(delta[None].double()))

    def largest(self, space: PixelSpace, shape: Sequence[int], masked: bool = True) -> float:
        """The radius at which every pixel that the mask leaves free can take any value."""
        if (key := (tuple(shape), masked)) not in self._placed:
            self._placed[key] = self.norm(
                self._free(shape) if masked else torch.ones(key[0], device="cpu")
            )
        return space.span * self._placed[key]

    def check(
        self, space: PixelSpace, shape: Sequence[int] | None = None, name: str = "eps"
    ) -> None:
        """Refuse a radius that was evidently given in grey levels."""
        if shape is not None:
            space.check_radius(self.eps, name, self.largest(space, shape, masked=False))

    def ball(self, space: PixelSpace, x: Tensor) -> Ball:
        """The allowed perturbations of images like the batch `x`, on its device."""
        dtype = delta_dtype(x)
        # Kept, because a copy from the host cannot be captured, and a graph reads it by address.
        if (key := (space, x.shape[1:], x.device, dtype)) not in self._placed:
            scale, shape = None, x.shape[1:]
            sizes = self.largest(PixelSpace(), shape), int(self._free(shape).sum())
            with torch.inference_mode(False):
                if self.mask is not None:
                    scale = torch.empty_like(x[:1], dtype=dtype).copy_(self.mask)
                elif space.std != (1.0,):
                    scale = x.new_ones((1,) * x.ndim, dtype=dtype)
                self._placed[key] = None if scale is None else space.to_tensor_units(scale), *sizes
        radius = x.new_full((1,) * x.ndim, self.eps, dtype=dtype)
        return self.ball_type(space, x[:1].detach(), radius, *self._placed[key])

    def for_bytes(self, level: float) -> Self:
        """The smallest threat of this kind that loses no size if changes are whole `level`s."""
        return self

    def rounded(self, delta: Tensor, level: float) -> Tensor:
        """`delta` as a whole number of `level`s in each pixel, without leaving the ball."""
        levels, fits, too_far = delta / level, 0.0, 1.0
        # Round to nearest if that fits. If not, round up only the elements that are closest.
        for _ in range(12):
            bias = (fits + too_far) / 2
            if self.norm((levels.abs() + bias).floor()) * level > self.eps * (1 + 1e-6):
                too_far = bias
            elif (fits := bias) == 0.5:
                break
        return (levels.abs() + fits).floor().copysign(levels)

    def _free(self, shape: Sequence[int]) -> Tensor:
        if self.mask is None:
            return torch.ones(shape, device="cpu")
        try:
            return (self.mask > 0).expand(1, *shape)[0]
        except RuntimeError:
            raise ValueError(
                f"a mask of shape {list(self.mask.shape)} does not fit images of {list(shape)}"
            ) from None


def _radius(eps: float) -> float:
    if not 0 <= eps < float("inf"):
        raise ValueError(f"a radius or a step size must be zero or positive, not {eps}")
    return float(eps)


def as_threat(eps: float | None, threat: Threat | None, mask: Tensor | None = None) -> Threat:
    """From the arguments of a public function, where `eps` is short for `threat=Linf(eps)`."""
    from sat_ext.threats.linf import Linf

    if (eps is None) == (threat is None):
        raise TypeError("give either eps, which is an l-infinity radius, or a threat, as L2(1.0)")
    chosen = threat or (Linf(eps) if isinstance(eps, Real | Tensor) else eps)
    if not isinstance(chosen, Threat):
        raise TypeError(f"expected a radius, or a threat such as L2(1.0), not {chosen!r}")
    if mask is not None and chosen.mask is not None:
        raise TypeError("the threat has a mask already")
    return chosen if mask is None else replace(chosen, mask=mask)
