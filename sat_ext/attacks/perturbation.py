"""A universal perturbation: applying it, saving it and loading it."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sat_ext.accelerator import Execution
from sat_ext.attacks.published import read_published
from sat_ext.records.tensors import TensorFormat, checksum
from sat_ext.registry import NORMS
from sat_ext.runtime.pixels import PixelSpace, delta_dtype
from sat_ext.threats import Linf, Threat

_FORMAT = TensorFormat("perturbation", migrations=[lambda facts: facts | {"norm": "linf"}])
_DIGESTS = TensorFormat("digests")
_UNKNOWN_ORIGIN = "It is not known which images it was fitted on, so none could be left out."


@dataclass(frozen=True, eq=False)
class Perturbation:
    """One change of the pixels, for every image. Call it on images, or use it as a transform."""

    delta: Tensor = field(repr=False)
    """[C, H, W], in pixel units."""
    eps: float = field(default=None, repr=False)  # type: ignore[assignment]
    """The radius that `delta` keeps to: by default the threat's, or else the size of `delta`."""
    space: PixelSpace = field(default_factory=PixelSpace)
    """What the tensors that it is applied to hold."""
    target: Tensor | None = field(default=None, repr=False)
    """The class or the scene that it aims at."""
    threat: Threat = field(default=None, kw_only=True)  # type: ignore[assignment]
    """What it was allowed to do; by default `Linf(eps)`."""
    fitted_on: Tensor | None = field(default=None, repr=False, kw_only=True)
    """The `digests` of the images that it was fitted or chosen on."""
    method: str = ""
    scores: dict[str, Any] = field(default_factory=dict, repr=False)
    """On held-out data, if it has been scored."""
    reliable: bool = True
    """False if the attack failed or was cut short, so that a much stronger one may exist."""
    notes: tuple[str, ...] = ()
    evaluations: int = 0
    """The input gradients spent on it, one an image."""
    execution: Execution | None = field(default=None, repr=False)
    """How the attack ran the model. It is not saved."""

    def __post_init__(self) -> None:
        size = (self.threat or Linf(0)).norm(self.delta)
        eps = self.eps if self.eps is not None else self.threat.eps if self.threat else size
        object.__setattr__(self, "threat", (self.threat or Linf(0)).sized(eps))
        object.__setattr__(self, "eps", self.threat.eps)
        if not size <= self.eps * (1 + max(1e-5, torch.finfo(self.delta.dtype).eps)):
            raise ValueError(
                f"delta has the size {size:g}, which is more than eps={self.eps:g}: "
                "leave eps out, and it takes the size that it has"
            )

    @property
    def mask(self) -> Tensor | None:
        """Where it was allowed to change the pixels, if not everywhere."""
        return self.threat.mask

    def __call__(self, images: Any, *rest: Any) -> Any:
        """Perturb a batch or one image: floats in its `space`, uint8, or a PIL image.

        The result has the same type, and is within `eps`. Further arguments, such as the labels
        in a torchvision pipeline, are passed through.
        """
        if rest:
            return (self(images), *rest)
        if not isinstance(images, Tensor):
            return self._on_picture(images)
        x = images.as_subclass(Tensor)
        x = x[None] if x.ndim == self.delta.ndim else x
        if x.dtype == torch.uint8:
            self._require_shape(x)
            levels = self.threat.rounded(self.delta, self.space.span / 255).to(x.device)
            return (images + levels).clamp(0, 255).to(torch.uint8)
        perturbed = self.apply(x)
        self.space.check_images(x)
        return perturbed.reshape(images.shape)

    def apply(self, x: Tensor) -> Tensor:
        """Perturb a batch of floats without looking at their range, which would wait for a GPU."""
        self._require_shape(x)
        delta = self.space.to_tensor_units(self.delta.to(x.device, delta_dtype(x))[None])
        return self.threat.ball(self.space, x).apply(x, delta, max(len(x), 1))

    def in_whole_levels(self) -> "Perturbation":
        """What is left of it in images that are saved as 8-bit files."""
        level = self.space.span / 255
        return replace(self, delta=self.threat.rounded(self.delta, level) * level)

    def like_noise(self, seed: int = 0) -> "Perturbation":
        """The control for this one: random signs of the same size, within the same mask."""
        ball = self.threat.ball(PixelSpace(), self.delta[None].cpu())
        noise = ball.noise(torch.Generator().manual_seed(seed))[0]
        return Perturbation(noise, None, self.space, self.target, "noise", threat=self.threat)  # type: ignore[arg-type]

    def to(self, device: torch.device | str) -> "Perturbation":
        moved: dict[str, Any] = {name: t.to(device) for name, t in self._tensors().items()}
        return replace(self, **moved)

    def into(self, space: PixelSpace) -> "Perturbation":
        """The same change of the pixels, for tensors in another space."""
        scale = space.span / self.space.span
        return replace(self, delta=self.delta * scale, eps=self.eps * scale, space=space)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As safetensors. A crash leaves an earlier file at `path` as it was.

        `fitted_on` goes into a file beside it, so that publishing this one gives away no image.
        """
        if self.threat.unit.norm not in NORMS:
            raise ValueError(
                f"a file cannot name the threat {self.threat!r}, and so could not be loaded: add "
                "it to sat_ext.registry.NORMS, or save Perturbation(uap.delta), the pixels alone"
            )
        names = ("eps", "method", "scores", "reliable", "notes", "evaluations")
        facts = {name: getattr(self, name) for name in names}
        facts |= {"space": asdict(self.space), "norm": self.threat.unit.norm}
        tensors = self._tensors() | ({} if self.threat.mask is None else {"mask": self.threat.mask})
        if (digests := tensors.pop("fitted_on", None)) is not None:
            _DIGESTS.write(_digests_file(path), {"digests": digests}, {})
            facts["digests"] = checksum([digests])
        _FORMAT.write(path, tensors, facts)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Perturbation":
        """Read a saved one onto the CPU, or a published `.npy` or `.pth` of its pixels alone."""
        if Path(path).suffix.lower() in (".npy", ".pth", ".pt") and not _is_safetensors(path):
            return cls(read_published(Path(path)), method="published", notes=(_UNKNOWN_ORIGIN,))
        tensors, facts = _FORMAT.read(path)
        if (expected := facts.pop("digests", None)) is not None:
            beside = _digests_file(path)
            digests = _DIGESTS.read(beside)[0]["digests"] if beside.exists() else None
            if digests is not None and checksum([digests]) == expected:
                tensors["fitted_on"] = digests
            else:
                facts["notes"] = list(dict.fromkeys([*facts["notes"], _UNKNOWN_ORIGIN]))
        facts |= {"space": PixelSpace.of(**facts["space"]), "notes": tuple(facts["notes"])}
        threat = NORMS.find(facts.pop("norm"))(facts["eps"], tensors.pop("mask", None))
        return cls(**tensors, **facts, threat=threat)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {name: getattr(self, name) for name in ("delta", "target", "fitted_on")}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _require_shape(self, x: Tensor) -> None:
        if x.shape[1:] != self.delta.shape:
            raise ValueError(
                f"a perturbation of shape {list(self.delta.shape)} "
                f"does not fit images of {list(x.shape)}"
            )

    def _on_picture(self, picture: Any) -> Any:
        from PIL import Image

        if not isinstance(picture, Image.Image):
            raise TypeError(f"images must be a tensor or a PIL image, not {type(picture).__name__}")
        pixels = np.array(picture.convert("L" if len(self.delta) == 1 else "RGB"))
        perturbed = self(torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1))
        return Image.fromarray(perturbed.permute(1, 2, 0).squeeze(2).numpy())


def _digests_file(path: str | os.PathLike[str]) -> Path:
    return Path(path).with_name(
        f"{Path(path).name.removesuffix('.safetensors')}.fitted_on.safetensors"
    )


def _is_safetensors(path: str | os.PathLike[str]) -> bool:
    """`save` writes safetensors under any name. Their JSON header begins at the ninth byte."""
    with open(path, "rb") as file:
        return file.read(10)[8:] == b'{"'
